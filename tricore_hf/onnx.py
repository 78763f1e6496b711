"""Exports a model to ONNX as its decoding step in a loop over the input, with the state as inputs and outputs."""

import copy
import importlib.util
import os
import warnings
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tricore_hf.cache_tricore import LayerState, layer_state_shapes
from tricore_hf.decoding_tricore import DecodeStep
from tricore_hf.modeling_tricore import TriCoreForCausalLM
from tricore_hf.quantisation import GROUP, Precision, QuantisedLinear, levels_of, quantized

OPSET = 20
_EXAMPLE_BATCH = 2  # a batch of 1 would be taken for a constant
# MatMulNBits then rounds its inputs to 8 bits too. Otherwise it unpacks a whole int8 matrix for every token.
_INTEGER_ARITHMETIC = 4


def _exact_sigmoid(x: Any) -> Any:
    """onnxruntime's own has no relative precision near 0, and an empty trace normalises any gate to full strength."""
    import onnxscript

    op: Any = onnxscript.opset20
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), op.Constant(value_float=1.0)))


class _StepThenHead(DecodeStep):
    """Makes the logits from the step's own output, so that the head can be cut off the graph there."""

    def forward(self, ids: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        _, output, *new_state = super().forward(ids, *state)
        return cast(Any, self.model).get_output_embeddings()(output), output, *new_state


class _MatMulNBits(nn.Module):
    """A `QuantisedLinear` as onnxruntime's operator, which takes unsigned levels in order and a scale per group."""

    levels: Tensor
    scales: Tensor

    def __init__(self, layer: QuantisedLinear) -> None:
        super().__init__()
        levels = levels_of(layer.packed).view(torch.uint8)
        self.outputs, inputs = levels.shape
        if layer.packed.dtype == torch.int8:
            bits, levels = 8, levels + 128  # as bytes, negative levels wrap around
        else:
            bits, levels = 4, levels + 8
            levels = levels[:, ::2] | levels[:, 1::2] << 4
        self.register_buffer("levels", levels.unflatten(1, (inputs // GROUP, -1)))
        self.register_buffer("scales", layer.scales.float().expand(-1, inputs // GROUP).contiguous())
        self.bias = layer.bias
        self.inputs, self.bits = inputs, bits

    def forward(self, x: Tensor) -> Tensor:
        sizes = {"K": self.inputs, "N": self.outputs, "bits": self.bits, "block_size": GROUP}
        product = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (x, self.levels, self.scales),
            {**sizes, "accuracy_level": _INTEGER_ARITHMETIC},
            dtype=x.dtype,
            shape=(*x.shape[:-1], self.outputs),
            version=1,
        )
        return product if self.bias is None else product + self.bias


def _exportable_copy(model: Any, quantize: Precision | None) -> Any:
    model = (copy.deepcopy(model) if quantize is None else quantized(model, quantize)).to("cpu", torch.float32).eval()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantisedLinear):
            model.set_submodule(name, _MatMulNBits(layer))
    return model


def _weights(module: nn.Module) -> dict[str, np.ndarray]:
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name: x.detach().contiguous().numpy() for name, x in named}


def _structure(layer: nn.Module) -> list[Any]:
    """All that decides a layer's graph. Layers differ in it if they have hooks or adapters, for example."""
    parts: list[Any] = [{name: x.shape for name, x in _weights(layer).items()}]
    # The index sets only the first decays, and whether they are a parameter or a buffer.
    described_apart = ("_parameters", "_buffers", "_modules", "layer_idx")
    for name, module in layer.named_modules():
        settings = {key: x for key, x in vars(module).items() if key not in described_apart}
        parts.append((name, type(module), tree_map_only(Tensor, id, settings)))
    return parts


def _keep_one_block(model: Any) -> list[nn.ModuleList]:
    """Cut the model down to its first block, mark that block's ends, and return all the blocks.

    A block is one layer, or all of them if they are not alike.
    """
    from tricore_hf.onnx_graph import MARK_DOMAIN

    def marked(name: str, values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, *others = values
        mark = f"{MARK_DOMAIN}::{name}"
        return torch.onnx.ops.symbolic(mark, (hidden,), dtype=hidden.dtype, shape=hidden.shape, version=1), *others

    backbone = model.get_decoder()
    layers, first = backbone.layers, _structure(backbone.layers[0])
    size = 1 if all(_structure(x) == first for x in layers[1:]) else len(layers)
    blocks = [layers[i : i + size] for i in range(0, len(layers), size)]
    backbone.layers, backbone.config.num_hidden_layers = blocks[0], size
    layers[0].register_forward_pre_hook(lambda _, inputs: marked("Start", inputs), prepend=True)
    layers[size - 1].register_forward_hook(lambda _, __, outputs: marked("End", outputs))
    return blocks


def _traced(step: _StepThenHead, config: Any) -> Any:
    shapes = layer_state_shapes(config, _EXAMPLE_BATCH) * config.num_hidden_layers
    inputs = torch.zeros(_EXAMPLE_BATCH, 1, dtype=torch.long), *map(torch.zeros, shapes)
    any_batch = {0: torch.export.Dim("batch")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own internals here
        exported: Any = torch.onnx.export(
            torch.export.export(step, inputs, dynamic_shapes=(any_batch, (any_batch,) * len(shapes))),
            custom_translation_table={torch.ops.aten.sigmoid.default: _exact_sigmoid},
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    exported.rename_axes({exported.model.graph.inputs[0].shape[0]: "batch"})
    return exported


def export_onnx(model: TriCoreForCausalLM, path: str | os.PathLike[str], quantize: Precision | None = None) -> None:
    """Write the model for any batch size and any length. The model is left as it is.

    The inputs are `input_ids` [batch, length] and then `h_0`, `F_0`, `p_0`, `h_1` and so on, all zero at first. The
    outputs are `logits` [batch, vocab] after the last token, and then `new_h_0` and so on, in the same order.

    Args:
        quantize: "int8" or "int4" writes the rounded matrices of `quantized`, for onnxruntime's MatMulNBits. A model
            that is a quantised copy already needs no `quantize`. All else is in fp32.
    """
    config = model.config
    if config.model_type != "tricore" or model.get_output_embeddings() is None:
        raise ValueError(f"Only a TriCoreForCausalLM can be exported, and this is a {type(model).__name__}.")
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError('Exporting needs onnxscript: pip install "tricore-hf[onnx]"')
    from onnxscript import optimizer

    from tricore_hf.onnx_graph import in_a_loop, repeat_block, take_out_weights

    # Tracing and optimising take seconds for each layer, and copying a finished graph takes next to nothing.
    model = _exportable_copy(model, quantize)
    blocks, step = _keep_one_block(model), _StepThenHead(model).eval()
    exported = _traced(step, model.config)
    prefix = next(f"{name}." for name, x in step.named_modules() if x is blocks[0])
    weights = take_out_weights(exported.model.graph, prefix)
    exported.optimize()
    graph = exported.model.graph
    repeat_block(graph, weights, list(map(_weights, blocks)))
    # Not left to onnxruntime, whose sigmoid is too coarse for the decays.
    optimizer.fold_constants(exported.model, onnx_shape_inference=False)
    optimizer.remove_unused_nodes(exported.model)

    state = [f"{name}_{layer}" for layer in range(config.num_hidden_layers) for name in LayerState._fields]
    names = ["input_ids", *state, "logits", "step_output", *(f"new_{name}" for name in state)]
    for x, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        x.name = name
    for node in graph:
        node.metadata_props.clear()  # stack traces, which hold local paths and outweigh a small model
    exported.model.graph = in_a_loop(graph)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exported.save(path)
