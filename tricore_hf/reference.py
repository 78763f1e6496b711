"""Imports a model of the bedrock-tricore package."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tricore_hf.configuration_tricore import REFERENCE_SETTINGS, TriCoreConfig
from tricore_hf.modeling_tricore import TriCoreForCausalLM
from tricore_hf.roles import discover_roles

_FLAGS = ("enable_surprise_gate", "enable_fast_weight", "enable_adaptive_loop", "enable_delta_rule")
# Our modules, and the reference's modules whose weights are stacked to make them.
_BLOCK_MODULES = {
    "input_norm": ["in_norm"],
    "surprise_proj": ["u_proj", "surprise_u_proj"],
    "write_gate.up": ["write_gate_proj.0"],
    "write_gate.down": ["write_gate_proj.2"],
    "trace_gate.up": ["elig_gate_proj.0"],
    "trace_gate.down": ["elig_gate_proj.2"],
    "gate_offset_proj": ["gate_token_proj"],
    "address_proj": ["proj_addr", "proj_q_res", "proj_k_res", "proj_v_res"],
    "router": ["hop_router"],
    "out_proj": ["proj_out"],
    "mlp_norm": ["think_norm"],
    "mlp.up": ["think_mlp.0"],
    "mlp.down": ["think_mlp.2"],
    "output_norm": ["out_norm"],
}
_OUTER_TENSORS = {
    "model.embed_tokens.weight": "embedding.weight",
    "model.token_roles.table": "gate_role_table.weight",
    "model.norm.weight": "final_norm.weight",
    "model.norm.bias": "final_norm.bias",
    "lm_head.weight": "lm_head.weight",
}


def import_reference() -> ModuleType:
    """bedrock-tricore's module `tricore`. It needs `torch.jit.script`, so on torch 2.16 its loop runs unscripted."""
    if hasattr(torch.jit, "script"):
        return importlib.import_module("tricore")
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return importlib.import_module("tricore")


def convert_tensors(tensors: Mapping[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Rename and reshape the reference's weights, or their gradients, to ours."""
    converted = {ours: tensors[theirs] for ours, theirs in _OUTER_TENSORS.items()}
    for index in range(layers):
        ours, theirs = f"model.layers.{index}", f"layers.{index}"
        for name in ("base_decay", "fast_lr", "fast_decay"):
            converted[f"{ours}.{name}"] = tensors[f"{theirs}.{name}_logit"].flatten()
        converted[f"{ours}.hop"] = tensors[f"{theirs}.hop_proj"][:, 0, 0]
        for module, parts in _BLOCK_MODULES.items():
            for kind in ("weight", "bias"):
                if f"{theirs}.{parts[0]}.{kind}" in tensors:
                    converted[f"{ours}.{module}.{kind}"] = torch.cat([tensors[f"{theirs}.{x}.{kind}"] for x in parts])
    return converted


def _declared_roles(lm: Any) -> dict[str, list[int]]:
    separator = [] if lm.separator_token is None else [int(lm.separator_token)]
    return {
        "no_write_token_ids": sorted({*separator, *map(int, lm.syntax_tokens or ())}),
        "hold_trace_token_ids": separator,
        "reset_trace_token_ids": sorted(map(int, lm.reset_trace_tokens or ())),
    }


@torch.no_grad()
def _check_same_logits(model: TriCoreForCausalLM, lm: Any, samples: list[Tensor]) -> None:
    tolerance = max(1e-3, 10 * torch.finfo(model.dtype).eps)
    for length in {len(row) for row in samples}:
        ids = torch.stack([row for row in samples if len(row) == length]).to(model.device)
        ours, theirs = model(ids, use_cache=False).logits, lm(ids)[0]
        if not torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
            raise ValueError(
                f"With the roles discovered in the samples, the logits differ from the reference's by up to "
                f"{(ours - theirs).abs().max():.3g}. Its autonomous_syntax mode picks roles from each whole input, "
                "and no fixed, causal set of roles reproduces it on these samples."
            )


def from_reference(lm: Any, samples: Iterable[Sequence[int] | Tensor] | None = None) -> TriCoreForCausalLM:
    """A copy of a `tricore.TriCoreLM` that computes the same function.

    Args:
        lm: The model to import.
        samples: Typical sequences of token ids. Required if `lm` uses `autonomous_syntax`, whose roles depend on the
            whole input: fixed roles are then discovered in them. The two models must agree on the samples.
    """
    if not hasattr(lm, "autonomous_syntax"):
        raise TypeError(f"from_reference needs a tricore.TriCoreLM, got {type(lm).__name__}.")
    rows = [] if samples is None else [torch.as_tensor(row) for row in samples]
    if lm.autonomous_syntax and not rows:
        raise ValueError("This model uses autonomous_syntax. Pass `samples`, sequences to discover its roles from.")
    block, embedding = lm.layers[0], lm.embedding.weight
    settings: dict[str, Any] = {
        "vocab_size": len(embedding),
        "hidden_size": block.d_model,
        "num_hidden_layers": len(lm.layers),
        "num_heads": block.n_heads,
        "head_dim": block.d_head,
        "max_loops": block.max_loops,
        **{flag: bool(getattr(lm, flag)) for flag in _FLAGS},
        **(discover_roles(rows) if lm.autonomous_syntax else _declared_roles(lm)),
        **REFERENCE_SETTINGS,
    }
    model = TriCoreForCausalLM(TriCoreConfig(**settings)).to(embedding.device, embedding.dtype)
    model.load_state_dict(convert_tensors(lm.state_dict(), len(lm.layers)))
    _check_same_logits(model, lm, rows)
    return model.train(lm.training)
