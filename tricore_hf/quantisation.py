"""A copy of a model whose large matrices have 8 or 4 bits a weight. Its state, gates and activations stay in fp32."""

import copy
import re
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from tricore_hf.devices import has_fast_bf16
from tricore_hf.linear_tricore import linear

Precision = Literal["int8", "int4"]
GROUP = 32  # weights of 4 bits that share a scale. Byte j of a group holds weights j and j + 16, low half first.
_INT4_LEVELS = (7.0, 7.5, 8.0, 8.5, 9.0)  # to which a group's largest weight may be scaled, before it is clipped to 8
_WEIGHTS_AT_ONCE = 2**17  # so that the search stays in the processor's cache
_SMALLEST_BF16_PRODUCT = 2**26  # in multiplications. Below it, converting the inputs and outputs costs more.


def _to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (weight / scales).round().to(torch.int8), scales


def _to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the scale with the least squared error. Its sign gives the largest weight the level -8."""
    groups = weight.unflatten(1, (-1, GROUP))
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = torch.stack([largest / -x for x in _INT4_LEVELS]).bfloat16().float()
    levels = (groups / scales).nan_to_num_().round_().clamp_(-8, 7)
    best = (levels * scales - groups).square_().sum(3, keepdim=True).min(0, keepdim=True).indices
    low, high = levels.take_along_dim(best, 0)[0].to(torch.int8).chunk(2, 2)
    return (low & 15 | high << 4).flatten(1).view(torch.uint8), scales.take_along_dim(best, 0)[0, ..., 0].bfloat16()


def levels_of(packed: Tensor) -> Tensor:
    """Each weight's whole number, as int8 [outputs, inputs]."""
    if packed.dtype == torch.int8:
        return packed
    pairs = packed.view(torch.int8).unflatten(1, (-1, GROUP // 2))
    return torch.cat([pairs << 4 >> 4, pairs >> 4], 2).flatten(1)


def _product(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    is_large = len(x) > 64 and x.numel() * len(packed) >= _SMALLEST_BF16_PRODUCT
    dtype = torch.bfloat16 if is_large and has_fast_bf16(x.device) else x.dtype
    levels = levels_of(packed).to(dtype)
    if packed.dtype == torch.int8:
        return linear(x.to(dtype), levels) * scales.T
    return linear(x.to(dtype), (levels.unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1)).to(x.dtype)


# An operator of its own, so that a replay sees the packed weights and reads only those.
torch.library.define("tricore::quantised_product", "(Tensor x, Tensor packed, Tensor scales) -> Tensor")
torch.library.impl("tricore::quantised_product", "CompositeExplicitAutograd", _product)


class QuantisedLinear(nn.Module):
    """
    Attributes:
        packed: int8 [outputs, inputs], or uint8 [outputs, inputs / 2].
        scales: fp32 [outputs, 1], or bf16 [outputs, inputs / 32].
    """

    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear, precision: Precision) -> None:
        super().__init__()
        blocks = layer.weight.detach().split(max(1, _WEIGHTS_AT_ONCE // layer.in_features))
        parts = [(_to_int8 if precision == "int8" else _to_int4)(x.float()) for x in blocks]
        for name, tensors in zip(("packed", "scales"), zip(*parts, strict=True), strict=True):
            self.register_buffer(name, torch.cat(tensors))
        self.bias = None if layer.bias is None else _in_fp32(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        product = torch.ops.tricore.quantised_product(x.flatten(0, -2), self.packed, self.scales)
        return (product if self.bias is None else product + self.bias).unflatten(0, x.shape[:-1])


def _in_fp32(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().to(torch.float32, copy=True), requires_grad=False)


def check_quantisable(model: Any, precision: Precision) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"quantize must be int8 or int4, got {precision!r}.")
    if model.config.model_type != "tricore":
        raise ValueError(f"Only TriCore can be quantised here, and this model is {model.config.model_type}.")
    if any(hasattr(x, "merged_adapters") for x in model.modules()):
        raise ValueError("Merge the adapters with merge_and_unload() before quantising.")
    is_quantised = any(isinstance(x, QuantisedLinear) for x in model.modules())
    if is_quantised or not all(x.is_floating_point() and not x.is_meta for x in model.parameters()):
        raise ValueError("This model is already quantised, or offloaded. Load it plainly.")


@torch.inference_mode(False)
def quantized(model: Any, precision: Precision) -> Any:
    """A copy of a `TriCoreForCausalLM` for inference, which exchanges states with the original.

    Its head has 8 bits in either case. The gates' matrices, and any whose inputs are no multiple of 32, stay in fp32.
    """
    check_quantisable(model, precision)
    replaced: dict[int, Any] = {
        id(x): QuantisedLinear(x, "int8" if x is model.get_output_embeddings() else precision)
        for name, x in model.named_modules()
        if type(x) is nn.Linear and x.in_features % GROUP == 0 and not re.search("gate|router", name)
    }
    others = (x for module in model.modules() if id(module) not in replaced for x in module.parameters(recurse=False))
    result = copy.deepcopy(model, replaced | {id(x): _in_fp32(x) for x in others}).eval()
    result.base_model.digest_for_states = partial(str, model.base_model.digest_for_states())
    result.save_pretrained = result.push_to_hub = _refuse_to_save
    return result


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise ValueError("A quantised copy cannot be saved. Save the original, and quantise it after loading.")
