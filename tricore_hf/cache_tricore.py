"""TriCore's decoding state: three fixed-size tensors per layer."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Cache

from .configuration_tricore import TriCoreConfig, check_format_version

_CHECKSUM_BASE = 0x2545F491  # odd, so that its powers never vanish modulo 2⁶⁴
_FILE_KIND = "tricore-state"
_FILE_VERSION = 1


class LayerState(NamedTuple):
    h: Tensor  # [B, D], the running summary
    F: Tensor  # [B, H, d, d], the fast weights: F @ key is the value stored under key
    p: Tensor  # [B, H, d], the key trace


def layer_state_shapes(config: TriCoreConfig, batch_size: int) -> tuple[tuple[int, ...], ...]:
    trace = (batch_size, config.num_heads, config.head_dim)
    return (batch_size, config.hidden_size), (*trace, config.head_dim), trace


def token_checksum(ids: Tensor, attention_mask: Tensor | None = None, earlier: Tensor | None = None) -> Tensor:
    """A rolling hash of each row's unmasked ids, modulo 2⁶⁴, that does not depend on how the row was split into calls.

    The last columns of `attention_mask` belong to `ids`.
    """
    length, terms = ids.shape[1], ids.long() + 1  # or leading zeros would leave no mark
    if attention_mask is None and earlier is not None and length == 1:
        return torch.add(terms[:, 0], earlier, alpha=_CHECKSUM_BASE)
    if attention_mask is not None:
        terms = terms * (attention_mask[:, -length:].to(ids.device) != 0)
    powers = torch.where(terms > 0, _CHECKSUM_BASE, 1).flip(1).cumprod(1).flip(1)
    checksum = terms[:, -1] + (terms[:, :-1] * powers[:, 1:]).sum(1)
    return checksum if earlier is None else checksum + earlier * powers[:, 0]


class TriCoreCache(Cache):
    """The state after the tokens fed so far. A model updates it by replacing its tensors, never by writing to them.

    Attributes:
        states: One `LayerState` per layer, in fp32 or fp64. Empty until the first call.
        seen_tokens: Number of positions fed, pads included.
        checksum: One number per row, by which `generate` recognises those tokens. None after `inputs_embeds`.
    """

    is_compileable = False
    is_croppable = False

    def __init__(
        self, states: Sequence[Sequence[Tensor]] = (), seen_tokens: int = 0, checksum: Tensor | None = None
    ) -> None:
        super().__init__(layers=[])
        self.states = [LayerState(*state) for state in states]
        self.seen_tokens = seen_tokens
        self.checksum = checksum

    def __repr__(self) -> str:
        return (
            f"TriCoreCache(layers={len(self.states)}, batch_size={self.batch_size}, "
            f"seen_tokens={self.seen_tokens}, nbytes={self.nbytes})"
        )

    @property
    def nbytes(self) -> int:
        """The size of the state tensors, over all rows and layers."""
        return sum(tensor.nbytes for state in self.states for tensor in state)

    @property
    def batch_size(self) -> int:
        return self.states[0].h.shape[0] if self.states else -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen_tokens

    def check_fits(self, config: TriCoreConfig, batch_size: int) -> None:
        """Raise unless this state can continue a batch of that size through a model of that shape."""
        if not self.states:
            return
        if self.batch_size != batch_size:
            raise ValueError(f"The cache has batch size {self.batch_size}, and the input has batch size {batch_size}.")
        if len(self.states) != config.num_hidden_layers:
            raise ValueError(f"The cache has {len(self.states)} layers, and the model has {config.num_hidden_layers}.")
        expected = layer_state_shapes(config, batch_size)
        for h, fast, p in self.states:
            if (h.shape, fast.shape, p.shape) != expected:
                found = tuple(tuple(x.shape) for x in (h, fast, p))
                raise ValueError(f"The cache holds h, F and p of shapes {found}, and this model needs {expected}.")

    def advance(
        self, states: Sequence[Sequence[Tensor]], length: int, ids: Tensor | None, attention_mask: Tensor | None = None
    ) -> None:
        """Take the states that follow `length` more tokens."""
        if ids is None or (self.states and self.checksum is None):
            self.checksum = None
        else:
            earlier = None if self.checksum is None else self.checksum.to(ids.device)
            self.checksum = token_checksum(ids, attention_mask, earlier)
        self.states = [LayerState(*state) for state in states]
        self.seen_tokens += length

    def _apply(self, function: Callable[[Tensor], Tensor]) -> None:
        self.states = [LayerState(*map(function, state)) for state in self.states]
        self.checksum = None if self.checksum is None else function(self.checksum)

    def detach(self) -> Self:
        """A copy without autograd history, for truncated backpropagation or to branch from this point."""
        copy = type(self)(self.states, self.seen_tokens, self.checksum)
        copy._apply(Tensor.detach)
        return copy

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self._apply(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._apply(lambda x: x.repeat_interleave(repeats, 0))

    def reset(self) -> None:
        self.states, self.seen_tokens, self.checksum = [], 0, None

    def crop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A TriCore state keeps no past, so it cannot be rolled back. Keep a cache.detach().")

    activate_past_recording = crop

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state as one safetensors file. The library replaces an existing file atomically."""
        tensors = {f"{i}.{name}": x for i, state in enumerate(self.states) for name, x in state._asdict().items()}
        if self.checksum is not None:
            tensors["checksum"] = self.checksum
        metadata = {
            "kind": _FILE_KIND,
            "format_version": str(_FILE_VERSION),
            "layers": str(len(self.states)),
            "seen_tokens": str(self.seen_tokens),
        }
        copies = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        save_file(copies, path, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved state onto the CPU. A model moves it to its own device."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != _FILE_KIND:
                    raise ValueError(f"{path} is not a saved TriCore state.")
                check_format_version(int(metadata["format_version"]), f"The state file {path}", _FILE_VERSION)
                # Cloned, because the library maps the file, which may be replaced while the state is in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            states = [[tensors[f"{i}.{name}"] for name in LayerState._fields] for i in range(int(metadata["layers"]))]
            return cls(states, int(metadata["seen_tokens"]), tensors.get("checksum"))
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"The state file {path} is truncated or damaged: {error!r}") from error
