"""Rewrites the ONNX graph of a decoding step: repeats its block for every layer, and loops it over the tokens.

A step takes the ids and the state, and gives the logits, the head's input and the new state.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

MARK_DOMAIN = "tricore"  # of the two nodes that mark the hidden states before and after the block


def _like(x: Any, name: str | None = None, shape: Any = None) -> Any:
    return ir.Value(name=name or x.name, type=x.type, shape=shape or x.shape)


def _needed_for(values: Sequence[Any]) -> set[Any]:
    needed, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in needed:
            needed.add(node)
            waiting += node.inputs
    return needed


def take_out_weights(step: Any, prefix: str) -> dict[str, Any]:
    """Make inputs of the weights under this prefix, so that no optimiser can fold them or merge equal ones."""
    names = [x for x in step.initializers if x.startswith(prefix)]
    weights = {name.removeprefix(prefix): step.initializers.pop(name) for name in names}
    for x in weights.values():
        x.const_value = None
        step.inputs.append(x)
    return weights


def repeat_block(step: Any, weights: Mapping[str, Any], values: Sequence[Mapping[str, np.ndarray]]) -> None:
    """Replace the marked block with a chain of copies, each with a state of its own and one of `values` as weights."""
    start, end = (x for x in step if x.domain == MARK_DOMAIN)
    (ids, *state), (logits, output, *new_state) = step.inputs[: -len(weights)], step.outputs
    needed = _needed_for([*end.inputs, *new_state])
    block, hidden = [x for x in step if x in needed], start.inputs[0]
    inputs, outputs = [ids], [logits, output]
    for i, arrays in enumerate(values):
        own = {start.outputs[0]: hidden} | {x: _like(x, f"{x.name}.{i}") if i else x for x in state}
        for name, x in weights.items():
            own[x] = _like(x, f"block_{i}.{name}")
            own[x].const_value = ir.tensor(arrays[name], name=own[x].name)
            step.register_initializer(own[x])
        for node in block:
            if any(x in own for x in node.inputs):  # the copies share what depends only on the ids
                own |= {x: _like(x, f"block_{i}.{x.name}") for x in node.outputs}
                reads, writes = ([own.get(x, x) for x in xs] for xs in (node.inputs, node.outputs))
                step.append(ir.Node(node.domain, node.op_type, reads, node.attributes.values(), outputs=writes))
        hidden = own[end.inputs[0]]
        inputs += [own[x] for x in state]
        outputs += [own[x] for x in new_state]

    end.outputs[0].replace_all_uses_with(hidden)
    for ends, replacement in ((step.inputs, inputs), (step.outputs, outputs)):
        ends.clear()
        ends.extend(replacement)
    step.remove(set(step) - _needed_for(outputs), safe=True)
    del step.opset_imports[MARK_DOMAIN]
    step.sort()


def in_a_loop(step: Any) -> Any:
    """A graph that takes ids [batch, length] through `step`, and applies the head once."""
    (ids, *state), (logits, output, *new_state) = step.inputs, step.outputs
    inputs = [_like(ids, shape=ir.Shape(["batch", "length"])), *map(_like, state)]
    outputs = list(map(_like, new_state))
    for x in (ids, *state, *new_state):
        x.name = f"step_{x.name}"

    needed = _needed_for([output, *new_state])
    head, weights = [x for x in step if x not in needed], list(step.initializers.values())
    step.outputs.clear()
    step.remove(head)
    step.initializers.clear()

    def constant(name: str, values: Any) -> Any:
        weights.append(ir.Value(name=name, const_value=ir.tensor(np.array(values), name=name)))
        return weights[-1]

    # Scan carries the state and the head's input from token to token. The latter starts as any tensor of its shape.
    step.inputs.clear()
    step.inputs.extend([*state, _like(output, "step_earlier_output"), ids])
    step.outputs.extend([*new_state, output])
    by_token = ir.node("Transpose", inputs[:1], {"perm": [1, 0]}, outputs=[ir.Value(name="ids_by_token")])
    columns = ir.node("Unsqueeze", [by_token.outputs[0], constant("last_axis", [2])], outputs=[ir.Value(name="ids")])
    last_output = _like(output, "last_output")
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
