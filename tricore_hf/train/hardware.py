"""Sets up the processes and the device of a run, and chooses the precision that suits them."""

import ctypes
import os
import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState

from tricore_hf.devices import has_fast_bf16, pick_device
from tricore_hf.train.recipe import Recipe

# Tokens × width² in a step. At half of this, one thread spends as long on converting to bf16 as it saves on products.
_SMALLEST_BF16_STEP = 2**21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def _keep_freed_memory() -> None:
    """By default glibc hands a step's activations back to the system, and the next step faults each page in again."""
    is_users_choice = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_users_choice or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Keeping even larger blocks would fragment the heap. Older versions of glibc refuse the first size.
    if any(mallopt(_M_MMAP_THRESHOLD, size) for size in (2**26, 2**25)):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def start_accelerator(recipe: Recipe, name: str | None, trackers: Sequence[str], log_dir: str | None) -> Accelerator:
    """It only places and synchronises. accelerate has one precision for a whole process, so the step has its own."""
    device, is_alone = pick_device(name), int(os.environ.get("WORLD_SIZE", 1)) == 1
    if device.index is not None:
        if not is_alone:
            raise ValueError(f"--device {name} would put every process on one device. Use --device {device.type}.")
        torch.accelerator.set_device_index(device.index)
    if device.type == "cpu":
        _keep_freed_memory()
    AcceleratorState._reset_state(reset_partial_state=is_alone)  # or an earlier run's device would stay
    flags = recipe.model
    uses_all_parameters = flags.enable_surprise_gate and flags.enable_fast_weight and flags.enable_adaptive_loop
    accelerator = Accelerator(
        mixed_precision="no",
        cpu=device.type == "cpu",  # unless told, several CPU processes would not join up
        log_with=list(trackers) or None,
        project_dir=log_dir,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=not uses_all_parameters)],
    )
    if missing := set(trackers) - set(map(str, accelerator.log_with)):  # accelerate would skip it silently
        raise ValueError(f"The tracker {missing.pop()} is not installed.")
    return accelerator


def with_precision(recipe: Recipe, device: torch.device) -> Recipe:
    """The recipe with the precision that will run: its own, or else that of `accelerate launch`, or else the faster."""
    precision: Any = recipe.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision is None:
        is_large = recipe.batch_size * recipe.context * recipe.model.hidden_size**2 >= _SMALLEST_BF16_STEP
        precision = "bf16" if recipe.text and is_large and has_fast_bf16(device) else "no"
    if precision not in ("no", "bf16", "fp16"):
        raise ValueError(f"TriCore does not train in {precision}. Use --mixed_precision bf16, fp16 or no.")
    return replace(recipe, mixed_precision="no" if precision == "fp16" and device.type == "cpu" else precision)
