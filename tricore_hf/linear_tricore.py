"""Linear layers by the faster of torch's two CPU libraries, where nothing could tell the difference."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# In fp32 torch calls MKL, which leaves AVX-512 unused on AMD's processors and takes twice as long as oneDNN there.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Rows, and rows × inputs², below which oneDNN's preparation for a new shape would cost more than it saves.
_FEWEST_ROWS, _SMALLEST_PRODUCT = 32, 2**22


def is_unobserved(module: nn.Module) -> bool:
    """Whether nothing, such as a hook or offloading, can tell if the module is called."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not (any(hooks) or "forward" in module.__dict__ or nn.modules.module._has_any_global_hook())


def is_plain_linear(module: nn.Module) -> bool:
    """Also not an adapter or a quantised layer."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and is_unobserved(module)


def _suits_onednn(x: Tensor) -> bool:
    """Its operator has no derivatives, and compilers and transforms make their own choice."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not (_HAS_ONEDNN and x.is_cpu):
        return False
    is_large = x.numel() >= _FEWEST_ROWS * x.shape[-1] and x.numel() * x.shape[-1] >= _SMALLEST_PRODUCT
    return (
        is_large
        and type(x) is Tensor
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack())
        and not (torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x) and weight.dtype == x.dtype:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def project(module: Any, x: Tensor) -> Tensor:
    """module(x)."""
    return linear(x, module.weight, module.bias) if _suits_onednn(x) and is_plain_linear(module) else module(x)
