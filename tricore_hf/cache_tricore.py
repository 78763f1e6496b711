"""TriCore's decoding state: three fixed-size tensors per layer."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Cache

from .configuration_tricore import TriCoreConfig, check_format_version
from .digest_tricore import Origin

_CHECKSUM_BASE = 0x2545F491  # odd, so that its powers never vanish modulo 2⁶⁴
_FILE_KIND = "tricore-state"
_FILE_VERSION = 2
# What a cache may hold for each row beside the layers' states. Each is None where it is unknown or not needed.
_ROW_FIELDS = ("checksum", "pad_counts", "last_output", "filler")


class LayerState(NamedTuple):
    h: Tensor  # [B, D], the running summary
    F: Tensor  # [B, H, d, d], the fast weights: F @ key is the value stored under key
    p: Tensor  # [B, H, d], the key trace


def layer_state_shapes(config: TriCoreConfig, batch_size: int) -> tuple[tuple[int, ...], ...]:
    heads, size = config.num_heads, config.head_dim
    return (batch_size, config.hidden_size), (batch_size, heads, size, size), (batch_size, heads, size)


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
        pad_counts: How many of each row's positions were pads. None until a mask is given.
        last_output: The backbone's output at each row's last token [B, D], from which the head predicts the next, and
            which a following pad repeats. Zeros in a row for which it is unknown.
        filler: The id that `generate` has put at the unread end of each row that finished early, and -1 for the others.
        origin: The weights that made the state, which stay in memory as long as it does. None accepts any.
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
        self.pad_counts: Tensor | None = None
        self.last_output: Tensor | None = None
        self.filler: Tensor | None = None
        self.origin: Origin | None = None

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

    @property
    def token_counts(self) -> Tensor:
        """The number of unmasked tokens that each row has read [B], on the CPU."""
        counts = torch.full((max(self.batch_size, 0),), self.seen_tokens, device="cpu")
        return counts if self.pad_counts is None else counts - self.pad_counts.cpu()

    @property
    def rows_with_output(self) -> Tensor:
        """Whether each row's `last_output` is known [B], on the CPU. It is not before the row's first token."""
        if self.last_output is None:
            return torch.zeros(max(self.batch_size, 0), dtype=torch.bool, device="cpu")
        return self.last_output.any(1).cpu()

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

    def bind(self, backbone: nn.Module) -> None:
        """Raise if other weights made this state. Weights are compared only when the cache comes to a new model."""
        origin = self.origin
        if origin is not None and origin.backbone is backbone:
            return
        arrival = Origin(backbone)
        if origin is not None and self.states and origin.digest != arrival.digest:
            raise ValueError(
                "This state was made by other weights than this model's, and would mislead it. To use it anyway, "
                "load it with TriCoreCache.load(path, check_weights=False), or set cache.origin = None."
            )
        self.origin = arrival

    def without_filler(self, ids: Tensor | None, unmasked: Tensor | None) -> Tensor | None:
        """The mask for the next ids, which also hides the filler that ends a finished row of `generate`'s output."""
        if self.filler is None or ids is None:
            return unmasked
        unmasked = torch.ones_like(ids, dtype=torch.bool) if unmasked is None else unmasked.clone()
        unmasked[:, 0] &= ids[:, 0] != self.filler.to(ids.device)
        return unmasked

    def advance(
        self,
        states: Sequence[Sequence[Tensor]],
        length: int,
        ids: Tensor | None,
        attention_mask: Tensor | None = None,
        last_output: Tensor | None = None,
    ) -> None:
        """Take the states that follow `length` more tokens."""
        if ids is None or (self.states and self.checksum is None):
            self.checksum = None
        else:
            earlier = None if self.checksum is None else self.checksum.to(ids.device)
            self.checksum = token_checksum(ids, attention_mask, earlier)
        if attention_mask is not None:
            pads = (attention_mask[:, -length:] == 0).sum(1)
            self.pad_counts = pads if self.pad_counts is None else pads + self.pad_counts.to(pads.device)
        self.states = [LayerState(*state) for state in states]
        self.seen_tokens += length
        self.last_output, self.filler = last_output, None

    def snapshot(self) -> tuple[Any, ...]:
        """What `restore` needs to undo the calls that follow."""
        return self.states, self.seen_tokens, self.origin, [getattr(self, name) for name in _ROW_FIELDS]

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.states, self.seen_tokens, self.origin, rows = snapshot
        for name, x in zip(_ROW_FIELDS, rows, strict=True):
            setattr(self, name, x)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> None:
        self.states = [LayerState(*map(function, state)) for state in self.states]
        for name in _ROW_FIELDS:
            if (x := getattr(self, name)) is not None:
                setattr(self, name, function(x))

    def detach(self) -> Self:
        """A copy without autograd history, for truncated backpropagation or to branch from this point."""
        copy = type(self)()
        copy.restore(self.snapshot())
        copy._apply(Tensor.detach)
        return copy

    @classmethod
    def join(cls, caches: Iterable["TriCoreCache"]) -> Self:
        """One batch of all these caches' rows, in order. An empty cache stands for one row that has read nothing.

        The caches are left as they are. A row that has read fewer tokens than another counts as padded on the left.
        """
        caches, joined = list(caches), cls()
        if not caches:
            raise ValueError("There are no caches to join.")
        if strangers := [type(x).__name__ for x in caches if not hasattr(x, "states")]:
            raise TypeError(f"join takes caches, such as stream.cache, and got a {strangers[0]}.")
        if not (filled := [x for x in caches if x.states]):
            return joined
        first = filled[0].states
        shapes = {tuple(x.shape[1:] for state in cache.states for x in state) for cache in filled}
        if len(shapes) > 1:
            raise ValueError("These caches cannot be joined, because they come from models of different shapes.")
        joined.origin = Origin.common([x.origin for x in filled if x.origin is not None])

        def stacked(parts: list[Tensor | None], unknown: int = 0) -> Tensor | None:
            # A loaded state lies on the CPU, and joins a running batch on its device.
            if (like := min((x for x in parts if x is not None), key=lambda x: x.is_cpu, default=None)) is None:
                return None
            blank = like.new_full((1, *like.shape[1:]), unknown)
            sizes = (max(x.batch_size, 1) for x in caches)
            rows = (blank.expand(n, *like.shape[1:]) if x is None else x for x, n in zip(parts, sizes, strict=True))
            return torch.cat([x.to(like.device) for x in rows])

        for layer in range(len(first)):
            tensors: Any = (stacked([x.states[layer][i] if x.states else None for x in caches]) for i in range(3))
            joined.states.append(LayerState(*tensors))
        counts: Any = stacked([x.token_counts if x.states else None for x in caches])
        joined.seen_tokens = int(counts.max())
        joined.pad_counts = joined.seen_tokens - counts
        if all(x.checksum is not None for x in filled):
            joined.checksum = stacked([x.checksum for x in caches])
        joined.last_output = stacked([x.last_output for x in caches])
        joined.filler = stacked([x.filler for x in caches], -1)
        return joined

    def split(self) -> list[Self]:
        """A cache for each row, as if it had been read alone and without pads. They share no memory with this one."""
        rows = []
        for index, count in enumerate(self.token_counts.tolist()):
            row = type(self)()
            row.restore(self.snapshot())
            row.seen_tokens, row.pad_counts = count, None
            row._apply(lambda x: x[index : index + 1].clone())  # noqa: B023
            rows.append(row)
        return rows

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        chosen = torch.as_tensor(indices)
        self._apply(lambda x: x[chosen.to(x.device)] if chosen.numel() else x[:0])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._apply(lambda x: x.repeat_interleave(repeats, 0))

    def reset(self) -> None:
        self.restore(type(self)().snapshot())

    def crop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A TriCore state keeps no past, so it cannot be rolled back. Keep a cache.detach().")

    activate_past_recording = crop

    def save(
        self, path: str | os.PathLike[str], notes: dict[str, Any] | None = None, logits: Tensor | None = None
    ) -> None:
        """Write the state as one safetensors file, with any notes as JSON and a stream's logits.

        An existing file is replaced atomically.
        """
        tensors = {f"{i}.{name}": x for i, state in enumerate(self.states) for name, x in state._asdict().items()}
        tensors |= {name: x for name in _ROW_FIELDS if (x := getattr(self, name)) is not None}
        tensors |= {} if logits is None else {"logits": logits}
        metadata = {
            "kind": _FILE_KIND,
            "format_version": str(_FILE_VERSION),
            "layers": str(len(self.states)),
            "seen_tokens": str(self.seen_tokens),
        }
        if notes:
            metadata["notes"] = json.dumps(notes)
        if self.origin is not None:
            metadata["weights_digest"] = self.origin.digest
        copies = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        path = os.path.expanduser(path)
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        save_file(copies, path, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], check_weights: bool = True) -> Self:
        """Read a saved state onto the CPU. A model moves it to its own device.

        With `check_weights`, a model refuses the state if other weights made it. Files of version 1 do not say.
        """
        return cls.load_with_extras(path, check_weights)[0]

    @classmethod
    def load_with_extras(
        cls, path: str | os.PathLike[str], check_weights: bool = True
    ) -> tuple[Self, dict[str, Any], Tensor | None]:
        try:
            with safe_open(os.path.expanduser(path), "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != _FILE_KIND:
                    raise ValueError(f"{path} is not a saved TriCore state.")
                check_format_version(int(metadata["format_version"]), f"The state file {path}", _FILE_VERSION)
                # Cloned, because the library maps the file, which may be replaced while the state is in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            states = [[tensors[f"{i}.{name}"] for name in LayerState._fields] for i in range(int(metadata["layers"]))]
            cache, notes = cls(states, int(metadata["seen_tokens"])), json.loads(metadata.get("notes", "{}"))
        except (SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise ValueError(f"The state file {path} is truncated or damaged: {error!r}") from error
        for name in _ROW_FIELDS:  # tensors with other names are passed over, so that more can join this version
            setattr(cache, name, tensors.get(name))
        if check_weights and "weights_digest" in metadata:
            cache.origin = Origin(digest=metadata["weights_digest"])
        return cache, notes, tensors.get("logits")
