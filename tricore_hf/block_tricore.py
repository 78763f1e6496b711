"""One TriCore block: projections and gates around the three operators."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .backends_tricore import operators_for
from .cache_tricore import layer_state_shapes
from .configuration_tricore import TriCoreConfig
from .linear_tricore import is_plain_linear, is_unobserved, project
from .ops_tricore import START, TORCH_OPERATORS, is_traced

SMALL_INIT_STD = 0.02


class Gates(NamedTuple):
    """What one block decided at each token."""

    surprise: Tensor  # [B, T], s
    write: Tensor  # [B, T, H], ω
    trace: Tensor  # [B, T, H], e
    hop_weights: Tensor  # [B, T, reads], w


def init_linear(layer: nn.Linear, scale: float = 1.0) -> None:
    """PyTorch's default, through the functions that leave loaded weights alone."""
    bound = scale / math.sqrt(layer.in_features)
    for parameter in layer.parameters():
        init.uniform_(parameter, -bound, bound)


def orthogonal(rows: int, like: Tensor) -> Tensor:
    """A random matrix as wide as `like`, with orthogonal rows or columns and entries of variance 1."""
    matrix = torch.empty(rows, like.shape[1], device=like.device, dtype=torch.float32)
    return nn.init.orthogonal_(matrix, gain=math.sqrt(max(matrix.shape)))


class MLP(nn.Module):
    def __init__(
        self, inputs: int, hidden: int, outputs: int, activation: Callable[[Tensor], Tensor], gated: bool = False
    ) -> None:
        super().__init__()
        self.activation, self.gated = activation, gated
        self.up, self.down = nn.Linear(inputs, 2 * hidden if gated else hidden), nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and self.training and torch.is_grad_enabled():
            # Fused into the backward pass, redoing the activation is all but free, and its output need not be kept.
            return checkpoint(self._finish, self.up(x), use_reentrant=False)
        return self._finish(project(self.up, x))

    def _finish(self, hidden: Tensor) -> Tensor:
        if self.gated:
            gate, value = hidden.chunk(2, -1)
            return project(self.down, self.activation(gate) * value)
        return project(self.down, self.activation(hidden))


def _can_be_joined(module: nn.Module) -> bool:
    layer = module.up if type(module) is MLP and is_unobserved(module) else module
    return is_plain_linear(layer) and layer.bias is not None


def _applied_together(x: Tensor, modules: list[Any]) -> list[Tensor]:
    """Each MLP's or linear layer's output. On a CPU, a thin product and its two gradients are mostly overhead."""
    is_worthwhile = len(modules) > 1 and modules[0].training and x.is_cpu and not is_traced()
    if not is_worthwhile or not all(map(_can_be_joined, modules)):
        return [project(module, x) for module in modules]
    layers = [module.up if isinstance(module, MLP) else module for module in modules]
    weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    parts = functional.linear(x, weight, bias).split([layer.out_features for layer in layers], -1)
    pairs = zip(modules, parts, strict=True)
    return [module._finish(part.contiguous()) if isinstance(module, MLP) else part for module, part in pairs]


def _as_products_take_it(x: Tensor) -> Tensor:
    """Autocast would make a copy for each product, and keep them all for the backward pass."""
    is_cast = x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


class Lookback(nn.Module):
    """Uses h from before each token in place of a short convolution, which would need a state of its own."""

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__()
        self.delay = nn.Parameter(torch.empty(config.hidden_size))
        self.address_mix = nn.Parameter(torch.empty(config.hidden_size))
        self.gate_proj = nn.Linear(config.hidden_size, 2 * config.num_heads, bias=False)
        self.init_own_weights()

    @torch.no_grad()
    def init_own_weights(self) -> None:
        # The newest token dominates h. Delayed channels give the readout the earlier ones apart from it.
        init.copy_(self.delay, torch.arange(len(self.delay)) % 2 == 0)
        init.ones_(self.address_mix)
        init.zeros_(self.gate_proj.weight)

    def forward(self, u: Tensor, summary: Tensor, first: Tensor, events: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """
        Args:
            u: The block's normed input [B, T, D].
            summary: h after each token [B, T, D].
            first: h before the first token [B, D].
            events: As in `ops_tricore`. A pad repeats h, so only the document starts matter here.

        Returns:
            What the readout starts from and what the addresses are made of, each [B, T, D], and an offset for the
            logits of the write and trace gates [B, T, H, 2].
        """
        before = torch.cat([first[:, None], summary[:, :-1]], 1) * ((events & START) == 0)[..., None]
        context = functional.layer_norm(before, before.shape[-1:]).to(u.dtype)
        return (
            summary.lerp(before, self.delay.to(summary.dtype)),
            torch.addcmul(u, self.address_mix.to(u.dtype), context),
            project(self.gate_proj, context).unflatten(-1, (-1, 2)),
        )


class TriCoreBlock(GradientCheckpointingLayer):
    """Maps hidden states [B, T, D] and a state to new hidden states, the new state and the gates."""

    fast_decay: Tensor

    def __init__(self, config: TriCoreConfig, layer_idx: int = 0) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        width, heads, size = config.hidden_size, config.num_heads, config.head_dim
        exact = torch.promote_types(torch.get_default_dtype(), torch.float32)  # 16 bits would round the decays

        self.input_norm = nn.LayerNorm(width)
        self.surprise_proj = nn.Linear(width, 2 * width)  # W_u above W_s
        self.base_decay = nn.Parameter(torch.empty(width, dtype=exact))
        self.write_gate = MLP(width, width // 2, heads, functional.silu)
        self.trace_gate = MLP(width, width // 2, heads, functional.silu)
        self.gate_offset_proj = nn.Linear(width, 2 * heads)  # W_t

        self.address_proj = nn.Linear(width, 4 * heads * size, bias=False)  # W_a, W_q, W_k and W_v, stacked
        self.fast_lr = nn.Parameter(torch.empty(heads, dtype=exact))
        if layer_idx in (config.fixed_decay_layers or ()):  # as a buffer, no loader or trainer can unfreeze it
            self.register_buffer("fast_decay", torch.empty(heads, dtype=exact))
        else:
            self.fast_decay = nn.Parameter(torch.empty(heads, dtype=exact))
        # FSDP fails on the gradient of an empty parameter.
        self.hop = nn.Parameter(torch.empty(config.max_loops, heads, size, size), requires_grad=config.max_loops > 0)
        self.router = nn.Linear(width, config.max_loops + 1)
        self.out_proj = nn.Linear(heads * size, width, bias=False)

        self.mlp_norm = nn.LayerNorm(width)
        hidden, activation = (3 * width // 2, functional.silu) if config.gated_mlp else (2 * width, functional.gelu)
        self.mlp = MLP(width, hidden, width, activation, config.gated_mlp)
        self.output_norm = nn.LayerNorm(width)
        self.lookback = Lookback(config) if config.lookback else None
        self.init_own_weights()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # `fully_shard` sets this flag, and needs one dtype for all that it trains. So the decays give up fp32.
        if name == "_is_fsdp_managed_module" and value:
            for own, x in list(self.named_parameters(recurse=False)):
                if x.requires_grad and x.dtype != self.hop.dtype:
                    setattr(self, own, nn.Parameter(x.detach().to(self.hop.dtype)))

    @torch.no_grad()
    def init_own_weights(self) -> None:
        """Set everything that differs from the default of its layer type."""
        config, exact = self.config, torch.promote_types(self.base_decay.dtype, torch.float32)
        init.copy_(self.base_decay, torch.linspace(-3 if config.text_init else 1, 3, config.hidden_size, dtype=exact))
        init.constant_(self.fast_lr, 2.2)
        init.copy_(self.fast_decay, torch.tensor(config.initial_decays(self.layer_idx), dtype=exact))
        for gate, bias in ((self.write_gate, 1.0), (self.trace_gate, config.trace_gate_init)):
            init.normal_(gate.down.weight, std=SMALL_INIT_STD)
            init.constant_(gate.down.bias, bias)
        init.zeros_(self.gate_offset_proj.bias)
        for offset in (self.hop, self.gate_offset_proj.weight):
            init.normal_(offset, std=0.0 if config.zero_init_offsets else SMALL_INIT_STD)
        weight = self.address_proj.weight
        if config.orthogonal_init:
            heads = [orthogonal(config.head_dim, weight) for _ in range(4 * config.num_heads)]
            init.copy_(weight, torch.cat(heads) / math.sqrt(3 * config.hidden_size))  # as large as the default
        if config.zero_init_offsets:
            is_base = torch.arange(len(weight), device=weight.device) < len(weight) // 4
            init.copy_(weight, weight * is_base[:, None])
        if config.readout_init != 1:
            init_linear(self.out_proj, config.readout_init)
        if config.text_init:
            init.constant_(self.output_norm.weight, 0.2 / math.sqrt(2 * config.num_hidden_layers))

    def forward(
        self,
        hidden_states: Tensor,
        h: Tensor | None = None,
        fast: Tensor | None = None,
        p: Tensor | None = None,
        events: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """
        Args:
            hidden_states: [B, T, D].
            h, fast, p: The state, zero by default. They are separate so that gradient checkpointing sees them.
            events: The pads, document starts and trace resets, as in `ops_tricore`. None by default.
            gate_bias: [B, T, H, 2], what the token ids add to the logits of the write and trace gates.

        Returns:
            The hidden states, h, F, p and the fields of `Gates`. The tuple is flat because reentrant checkpointing
            silently drops the gradients of nested outputs.
        """
        config, (batch, length, _) = self.config, hidden_states.shape
        device, exact = hidden_states.device, torch.promote_types(hidden_states.dtype, torch.float32)
        # For one token, a compiler does better by fusing the plain definitions than by calling three kernels.
        operators = TORCH_OPERATORS if length == 1 and is_traced() else operators_for(device)
        h, fast, p = (
            hidden_states.new_zeros(layer_state_shapes(config, batch)[i], dtype=exact)
            if x is None
            else x.to(device, exact)
            for i, x in enumerate((h, fast, p))
        )
        if events is None:
            events = torch.zeros(batch, length, dtype=torch.uint8, device=device)

        normed = self.input_norm(hidden_states)
        u = _as_products_take_it(normed)
        summary, surprise, last_h = operators.surprise_scan(
            project(self.surprise_proj, u).view(batch, length, 2, -1),
            self.base_decay.to(exact).sigmoid(),
            h,
            events,
            config.enable_surprise_gate,
        )
        addressed = u
        if self.lookback is not None:
            summary, addressed, offset = self.lookback(u, summary, h, events)
            gate_bias = offset if gate_bias is None else gate_bias + offset
        gates = self._gates(u, surprise, gate_bias)
        z = summary.to(hidden_states.dtype)

        if config.enable_fast_weight:
            addresses = project(self.address_proj, addressed).view(batch, length, 4, *p.shape[1:])
            write_keys, values, read_keys, p = operators.trace_scan(addresses, gates.trace, p, events)
            recalled, fast = operators.memory(
                write_keys,
                values,
                read_keys,
                self.fast_lr.to(exact).sigmoid() * gates.write,
                functional.logsigmoid(self.fast_decay.to(exact)),
                (self.hop if config.enable_adaptive_loop else self.hop[:0]).to(exact),
                gates.hop_weights,
                fast,
                events,
                config.enable_delta_rule,
            )
            z = z + project(self.out_proj, recalled.flatten(2))

        if config.enable_adaptive_loop:
            features = self.mlp_norm(z) + normed if config.gated_mlp else self.mlp_norm(z)
            z = torch.addcmul(z, surprise[..., None].to(z.dtype), self.mlp(features))
        update = functional.dropout(self.output_norm(z), config.dropout) if self.training else self.output_norm(z)
        return hidden_states + update, last_h, fast, p, *gates

    def _gates(self, u: Tensor, surprise: Tensor, gate_bias: Tensor | None) -> Gates:
        config, exact = self.config, surprise.dtype
        has_gates, has_router = config.enable_surprise_gate, config.enable_adaptive_loop
        gate_layers = [self.write_gate, self.trace_gate, self.gate_offset_proj] if has_gates else []
        outputs = _applied_together(u, [*gate_layers, self.router] if has_router else gate_layers)
        # With the few reads as the last axis, torch's CPU softmax is many times slower.
        hop_weights = outputs[-1].mT.softmax(1, dtype=exact).mT if has_router else torch.ones_like(surprise)[..., None]
        if not has_gates:
            opened = surprise.new_ones(*surprise.shape, config.num_heads)
            return Gates(surprise, opened, opened, hop_weights)

        logits = torch.stack(outputs[:2], -1) + (surprise - 0.5)[..., None, None]
        logits = logits.add(outputs[2].view_as(logits), alpha=config.gate_gain)
        write, trace = (logits if gate_bias is None else logits + gate_bias).sigmoid().unbind(-1)
        if config.write_threshold:  # a closed gate keeps its gradient, so that it can open again
            write = write - write.detach() * (write < config.write_threshold)
        return Gates(surprise, write, trace, hop_weights)
