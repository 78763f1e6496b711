"""Linear layers by the fastest of torch's products on this CPU, where nothing could tell the difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# In fp32 torch calls MKL, which leaves AVX-512 unused on AMD's processors and takes twice as long as oneDNN there.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Without oneDNN's bf16, a product in bf16 takes seven times as long as widening its operands to fp32 first.
_HAS_BF16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
# Rows, and rows × inputs², below which oneDNN's preparation for a new shape would cost more than it saves.
_FEWEST_ROWS, _SMALLEST_PRODUCT = 32, 2**22


def is_unobserved(module: nn.Module) -> bool:
    """Whether nothing, such as a hook or offloading, can tell if the module is called."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not (any(hooks) or "forward" in module.__dict__ or nn.modules.module._has_any_global_hook())


def is_plain_linear(module: nn.Module) -> bool:
    """Also not an adapter or a quantised layer."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and is_unobserved(module)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _faster_product(x: Tensor) -> Callable[..., Tensor] | None:
    """Only in plain inference: oneDNN's operator has no derivatives, and compilers make their own choice."""
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or not x.is_cpu
        or x.numel() < _FEWEST_ROWS * x.shape[-1]
    ):
        return None
    is_traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or type(x) is not Tensor
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    if is_traced or is_transformed or torch.is_autocast_enabled("cpu"):
        return None
    if x.dtype == torch.bfloat16:
        return None if _HAS_BF16 else _widened
    is_large = x.dtype == torch.float32 and x.numel() * x.shape[-1] >= _SMALLEST_PRODUCT
    return _by_onednn if is_large and _HAS_ONEDNN and torch.backends.mkldnn.enabled else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ((weight.dtype == x.dtype and _faster_product(x)) or functional.linear)(x, weight, bias)


def project(module: Any, x: Tensor) -> Tensor:
    """module(x)."""
    return linear(x, module.weight, module.bias) if _faster_product(x) and is_plain_linear(module) else module(x)
