"""TriCore for Hugging Face Transformers. Importing this package registers it with the Auto classes."""

import importlib
import os
import sys
from typing import Any

__version__ = "0.2.0"

# Each public name's module, which is imported when the name is first used.
_HOMES = {
    "TriCoreBlock": "block_tricore",
    "TriCoreCache": "cache_tricore",
    "TriCoreConfig": "configuration_tricore",
    "TriCoreForCausalLM": "modeling_tricore",
    "TriCoreForSequenceClassification": "modeling_tricore",
    "TriCoreForTokenClassification": "modeling_tricore",
    "TriCoreModel": "modeling_tricore",
    "TriCoreStream": "streaming",
    "discover_roles": "roles",
    "export_onnx": "onnx",
    "from_reference": "reference",
    "pretrained_path": "pretrained",
    "quantized": "quantisation",
    "weights_digest": "digest_tricore",
    **dict.fromkeys(("surprise_scan", "trace_scan", "memory", "PAD", "START", "RESET_TRACE"), "operators"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


def _is_the_command() -> bool:
    """Whether this process is `tricore` or `python -m tricore_hf`, for which Python imports this file first."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] == __name__
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("tricore", "tricore.exe")


# torch takes seconds to import, and the command answers `--help` and a mistyped option without it.
if not _is_the_command():
    importlib.import_module(f"{__name__}.auto")
