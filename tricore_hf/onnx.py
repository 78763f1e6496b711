"""Exports a model to ONNX as its decoding step in a loop over the input, with the state as inputs and outputs."""

import copy
import importlib.util
import os
import warnings
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tricore_hf.cache_tricore import LayerState, layer_state_shapes
from tricore_hf.decoding_tricore import DecodeStep
from tricore_hf.modeling_tricore import TriCoreForCausalLM

OPSET = 20
_EXAMPLE_BATCH = 2  # a batch of 1 would be taken for a constant


def _exact_sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own has no relative precision near 0, and an empty trace normalises any gate to full strength."""
    return (1 + (-x).exp()).reciprocal()


class _StepThenHead(DecodeStep):
    """Makes the logits from the step's own output, so that the head can be cut off the graph there."""

    def forward(self, ids: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        _, output, *new_state = super().forward(ids, *state)
        return cast(Any, self.model).get_output_embeddings()(output), output, *new_state


def _in_a_loop(step: Any) -> Any:
    """A graph that takes ids [batch, length] through `step`, a graph of `_StepThenHead`, and applies the head once."""
    import onnx_ir as ir

    def like(x: Any, shape: Any = None) -> Any:
        return ir.Value(name=x.name, type=x.type, shape=shape or x.shape)

    (ids, *state), (logits, output, *new_state) = step.inputs, step.outputs
    inputs = [like(ids, ir.Shape(["batch", "length"])), *map(like, state)]
    outputs = list(map(like, new_state))
    for x in (ids, *state, *new_state):
        x.name = f"step_{x.name}"

    needed, waiting = set(), [output, *new_state]
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in needed:
            needed.add(node)
            waiting += node.inputs
    head, weights = [x for x in step if x not in needed], list(step.initializers.values())
    step.outputs.clear()
    step.remove(head)
    step.initializers.clear()

    def constant(name: str, values: Any) -> Any:
        weights.append(ir.Value(name=name, const_value=ir.tensor(np.array(values), name=name)))
        return weights[-1]

    # Scan carries the state and the head's input from token to token. The latter starts as any tensor of its shape.
    step.inputs.clear()
    step.inputs.extend([*state, ir.Value(name="step_earlier_output", type=output.type, shape=output.shape), ids])
    step.outputs.extend([*new_state, output])
    by_token = ir.node("Transpose", inputs[:1], {"perm": [1, 0]})
    columns = ir.node("Unsqueeze", [by_token.outputs[0], constant("last_axis", [2])])
    last_output = ir.Value(name="last_output", type=output.type, shape=output.shape)
    scan = ir.node(
        "Scan",
        [*inputs[1:], inputs[1], columns.outputs[0]],
        {"body": step, "num_scan_inputs": 1},
        outputs=[*outputs, last_output],
    )
    for node in head:
        for place in (i for i, x in enumerate(node.inputs) if x is output):
            node.replace_input_with(place, last_output)
    nodes = [by_token, columns, scan, *head]
    return ir.Graph(
        inputs, [logits, *outputs], nodes=nodes, initializers=weights, opset_imports=step.opset_imports, name="tricore"
    )


def export_onnx(model: TriCoreForCausalLM, path: str | os.PathLike[str]) -> None:
    """Write the model in fp32, for any batch size and any length. The model is left as it is.

    The inputs are `input_ids` [batch, length] and then `h_0`, `F_0`, `p_0`, `h_1` and so on, all zero at first. The
    outputs are `logits` [batch, vocab] after the last token, and then `new_h_0` and so on, in the same order.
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
    step = _StepThenHead(copy.deepcopy(model).to("cpu", torch.float32)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own internals here
        program = torch.export.export(step, (ids, *state), dynamic_shapes=(any_batch, (any_batch,) * len(state)))
        exported: Any = torch.onnx.export(
            program.run_decompositions({torch.ops.aten.sigmoid.default: _exact_sigmoid}),
            input_names=["input_ids", *state_names],
            output_names=["logits", "step_output", *(f"new_{name}" for name in state_names)],
            opset_version=OPSET,
            verbose=False,
        )
    exported.rename_axes({exported.model.graph.inputs[0].shape[0]: "batch"})
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, which hold local paths and outweigh a small model
    exported.model.graph = _in_a_loop(exported.model.graph)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exported.save(path)
