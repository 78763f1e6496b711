"""Writes llama.cpp's baselines in fp32, with random weights, no tokenizer and about TriCore's parameters."""

from pathlib import Path
from typing import Any

import numpy as np

from evaluation.benchmark.models import Size

Shapes = dict[str, tuple[int, ...]]
_BLOCK = 32  # llama.cpp quantises rows in blocks of this many weights


def _mamba2(writer: Any, size: Size) -> tuple[int, Shapes]:
    """Its layer has half the parameters of TriCore's. For the large size, this is the published Mamba-2 130M."""
    ours = size.shape()
    width, inner = ours.hidden_size, 2 * ours.hidden_size
    heads, state = (inner // 64, 128) if size.is_large else (ours.num_heads, ours.head_size)
    writer.add_feed_forward_length(0)
    writer.add_head_count(heads)  # some builds read the heads here, and others as the rank of the time step
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(1)
    return 2 * ours.num_hidden_layers, {
        "attn_norm.weight": (width,),
        "ssm_in.weight": (2 * inner + 2 * state + heads, width),
        "ssm_conv1d.weight": (inner + 2 * state, 4),
        "ssm_conv1d.bias": (inner + 2 * state,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (width, inner),
    }


def _llama(writer: Any, size: Size) -> tuple[int, Shapes]:
    """TriCore's depth and width, and the widest MLP that gives it no more parameters."""
    ours = size.shape()
    width, layers = ours.hidden_size, ours.num_hidden_layers
    per_layer = (size.parameters - size.vocab_size * width) // layers
    mlp = (per_layer - 4 * width**2) // (3 * width * _BLOCK) * _BLOCK
    writer.add_feed_forward_length(mlp)
    writer.add_head_count(ours.num_heads)
    return layers, {
        **{f"{name}_norm.weight": (width,) for name in ("attn", "ffn")},
        **{f"attn_{name}.weight": (width, width) for name in ("q", "k", "v", "output")},
        **{f"ffn_{name}.weight": (mlp, width) for name in ("gate", "up")},
        "ffn_down.weight": (width, mlp),
    }


def write_gguf(architecture: str, size: Size, path: Path) -> None:
    """`architecture` is mamba2 or llama. The head is tied to the embeddings."""
    from gguf import GGUFWriter

    writer, width, chance = GGUFWriter(path, architecture), size.shape().hidden_size, np.random.default_rng(0)
    layers, block = {"mamba2": _mamba2, "llama": _llama}[architecture](writer, size)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_context_length(size.positions)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(size.vocab_size)
    writer.add_tokenizer_model("none")
    shapes: Shapes = {"token_embd.weight": (size.vocab_size, width), "output_norm.weight": (width,)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for name, shape in shapes.items():
        mean = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0  # or the state would vanish or overflow
        writer.add_tensor(name, mean + 0.07 * (chance.random(shape, np.float32) - 0.5))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
