"""A digest of a model's weights, which ties scores, cards and saved states to the weights that made them."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

_HEAD = "lm_head.weight"


def weights_digest(model: nn.Module, precision: torch.dtype = torch.float32) -> str:
    """The SHA-256 of the names, shapes and values of a model's weights, with the values rounded to `precision`.

    The device, offloading and a cast that keeps the values, such as bf16 to fp32, do not change it. A cast that rounds
    them does, and so does a peft adapter. A backbone has a digest of its own, whatever head it came with. Pass the
    model without a DDP or `torch.compile` wrapper, and under FSDP call this on every process.
    """

    def whole(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return load_offloaded_parameter(model, name)
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    return _digest(((name, whole(name, x)) for name, x in model.state_dict().items()), precision)


def folder_digest(folder: str | os.PathLike[str]) -> str:
    """`weights_digest` of the model that `save_pretrained` wrote to this folder, read one tensor at a time."""
    folder = Path(folder)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        names = {SAFE_WEIGHTS_NAME}
        if not (folder / SAFE_WEIGHTS_NAME).is_file() and (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
            names = set(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values())
        for name in names:
            with safe_open(folder / name, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118

    try:
        return _digest(tensors(), torch.float32)
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"The weights in {folder} are truncated or damaged: {error}") from error


class Origin:
    """The weights that made a state: a backbone in memory, or the digest from a file. Nothing is hashed until asked."""

    def __init__(self, backbone: Any = None, digest: str = "") -> None:
        self.backbone, self._digest, self._versions = backbone, digest, None
        # A state that is carried through training belongs to the weights as they are when it is saved.
        is_training = backbone is not None and backbone.training and torch.is_grad_enabled()
        if backbone is not None and not is_training and not torch.compiler.is_compiling():
            self._versions = _versions(backbone)

    @property
    def digest(self) -> str:
        if self.backbone is None:
            return self._digest
        if not torch.compiler.is_compiling() and self._versions not in (None, _versions(self.backbone)):
            return "overwritten"  # no model has that digest
        id(self.backbone)  # ties a compiled graph, in which the digest is a constant, to this very model
        return self.backbone.digest_for_states()

    @staticmethod
    def common(origins: Iterable["Origin"]) -> "Origin | None":
        """One that stands for them all. Weights are hashed only if the states come from different places."""
        distinct = list({(id(x.backbone), x._digest, tuple(x._versions or ())): x for x in origins}.values())
        if len(distinct) > 1 and len({x.digest for x in distinct}) > 1:
            raise ValueError(
                "These states were made by different weights, and cannot share a batch. To join them anyway, set "
                "cache.origin = None on each."
            )
        return min(distinct, key=lambda x: x.backbone is None, default=None)

    # A copy of a cache must not hold a copy of the model.
    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, self.digest)


def _versions(model: nn.Module) -> list[int]:
    """How often each weight has been written to. Offloaded weights and those made in inference mode keep no count."""
    return [x._version for x in model.parameters() if not (x.is_meta or x.is_inference())]


def _digest(tensors: Iterable[tuple[str, Tensor]], precision: torch.dtype) -> str:
    parts = {}
    for name, tensor in tensors:
        values = tensor.detach().cpu()
        if values.is_floating_point():
            values = values.float().to(precision)
        content = values.flatten().contiguous().view(torch.uint8).numpy().data if values.numel() else b""
        parts[name] = [list(values.shape), hashlib.sha256(content).hexdigest()]
    if list(parts.values()).count(parts.get(_HEAD, [])) > 1:  # a tied head, which files may leave out
        del parts[_HEAD]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
