"""Exports one decoding step to ONNX, with the state as inputs and outputs."""

import copy
import importlib.util
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tricore_hf.cache_tricore import LayerState, layer_state_shapes
from tricore_hf.decoding import DecodeStep
from tricore_hf.modeling_tricore import TriCoreForCausalLM

OPSET = 20
_EXAMPLE_BATCH = 2  # a batch of 1 would be taken for a constant


def _exact_sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own has no relative precision near 0, and an empty trace normalises any gate to full strength."""
    return (1 + (-x).exp()).reciprocal()


def export_onnx(model: TriCoreForCausalLM, path: str | os.PathLike[str]) -> None:
    """Write the model's step for one token, in fp32 and for any batch size. The model is left as it is.

    The inputs are `input_ids` [batch, 1] and then `h_0`, `F_0`, `p_0`, `h_1` and so on, all zero at first. The outputs
    are `logits` [batch, vocab] and then `new_h_0` and so on, in the same order.
    """
    config = model.config
    if config.model_type != "tricore" or model.get_output_embeddings() is None:
        raise ValueError(f"Only a TriCoreForCausalLM can be exported, and this is a {type(model).__name__}.")
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError('Exporting needs onnxscript: pip install "tricore-hf[onnx]"')

    layers = range(config.num_hidden_layers)
    state_names = [f"{name}_{layer}" for layer in layers for name in LayerState._fields]
    state = [torch.zeros(shape) for _ in layers for shape in layer_state_shapes(config, _EXAMPLE_BATCH)]
    ids, any_batch = torch.zeros(_EXAMPLE_BATCH, 1, dtype=torch.long), {0: torch.export.Dim("batch")}
    step = DecodeStep(copy.deepcopy(model).to("cpu", torch.float32)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own internals here
        program = torch.export.export(step, (ids, *state), dynamic_shapes=(any_batch, (any_batch,) * len(state)))
        exported: Any = torch.onnx.export(
            program.run_decompositions({torch.ops.aten.sigmoid.default: _exact_sigmoid}),
            input_names=["input_ids", *state_names],
            output_names=["logits", *(f"new_{name}" for name in state_names)],
            opset_version=OPSET,
            verbose=False,
        )
    exported.rename_axes({exported.model.graph.inputs[0].shape[0]: "batch"})
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, which hold local paths and outweigh a small model
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exported.save(path)
