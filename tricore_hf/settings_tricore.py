"""The settings that a TriCore config shares with a training recipe. They need neither torch nor Transformers."""

# No `from __future__ import annotations` here: it would turn off the config's type checks.
from dataclasses import dataclass


@dataclass(kw_only=True)
class TriCoreSettings:
    """A TriCore model's shape, initialisation and ablations.

    Args:
        hidden_size: The width.
        num_hidden_layers: The number of blocks.
        num_heads: The number of heads in each block. Each of TriCore's has one memory matrix.
        head_dim: The size of a head, which is independent of the width.
        dropout: The share of the embeddings and of each block's outputs that training drops.
        tie_word_embeddings: Whether the output layer shares the embedding's weights.
        max_loops: The number of extra hops: how often the memory is read again with what the last read found.
        lookback: Whether the addresses, the gates and the readout also see the summary from before the token.
        gated_mlp: Whether the readout MLP is a SwiGLU that also sees the block's input.
        role_penalty: What a token's role subtracts from its gate's logit. Without one, the gate closes exactly.
        use_token_gate_table: Whether each token id has learned gate offsets, shared by all layers.
        gate_gain: What the learned gate offsets are multiplied by. A smaller gain makes the gates learn more slowly.
        write_threshold: A write gate below this is exactly 0, so that a long input leaks nothing into the memory.
        write_penalty: The weight of the mean write gate in the training loss. It teaches the gate to stay closed.
        fast_decay_init: The initial logit of the memory's decay, as one value or one per head. 30 means no decay.
        layer_decay_init: That logit for each of the first layers, in place of `fast_decay_init`. None skips a layer.
        fixed_decay_layers: The layers, counted from 0, in which the memory's decay is not trained.
        zero_init_offsets: Whether the query, key, value, hop and gate offsets start at zero or at random.
        trace_gate_init: The initial logit of the trace gate. At 3, each token is first stored under the one before it.
        readout_init: How many times larger than usual the projection of what the memory recalls starts.
        orthogonal_init: Whether the embeddings and the address projection start orthogonal. Tokens then have addresses
            that hardly overlap, if vocab_size ≤ hidden_size ≤ head_dim.
        text_init: Whether to start with small embeddings and block outputs, as tied embeddings need, and with summaries
            of every length from one token up.
        enable_surprise_gate: An ablation. False fixes the surprise at 0.5 and opens the write and trace gates.
        enable_fast_weight: An ablation. False removes the memory.
        enable_adaptive_loop: An ablation. False removes the extra hops and the readout MLP.
        enable_delta_rule: An ablation. False adds each value to the memory instead of replacing the old one.
    """

    hidden_size: int = 128
    num_hidden_layers: int = 1
    num_heads: int = 4
    head_dim: int = 32
    dropout: float | int = 0.0
    tie_word_embeddings: bool = False

    max_loops: int = 2
    lookback: bool = False
    gated_mlp: bool = False
    role_penalty: float | int | None = None
    use_token_gate_table: bool = True
    gate_gain: float | int = 8.0
    write_threshold: float | int = 0.0
    write_penalty: float | int = 0.0

    fast_decay_init: float | int | list[float | int] = 4.5
    layer_decay_init: list[float | int | None] | None = None
    fixed_decay_layers: list[int] | None = None
    zero_init_offsets: bool = True
    trace_gate_init: float | int = 0.0
    readout_init: float | int = 1.0
    orthogonal_init: bool = False
    text_init: bool = False

    enable_surprise_gate: bool = True
    enable_fast_weight: bool = True
    enable_adaptive_loop: bool = True
    enable_delta_rule: bool = True
