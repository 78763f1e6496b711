"""Which device to run on, and what it is quick at."""

import torch


def pick_device(name: str | None = None) -> torch.device:
    """The device of that name or, by default, a CUDA GPU or else the CPU.

    Other accelerators, such as Apple's, have no TriCore kernels and would loop over tokens, so they must be asked for.
    """
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"--device {name} is not a device. Name one such as cpu, cuda, cuda:1 or mps.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present is not None and present.type == device.type else 0
    if (device.index or 0) >= count:
        raise ValueError(f"--device {name} is not here: torch sees {count} {device.type} devices. Try --device cpu.")
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether it multiplies matrices in bf16 natively. Emulating that is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # The first says what the chip can do, and the second whether oneDNN is allowed to use it.
    return (
        device.type == "cpu"
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
