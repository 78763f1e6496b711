"""Turns a user's names and options into text that is safe to publish."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from tricore_hf.train.recipe import LOCATIONS

_PLAIN_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # as on the Hub
_LOCATIONS = {*LOCATIONS, "architecture", "location"}
_NEVER_LOCATIONS = {"text_column", "prompt_column", "completion_column", "messages_column", "columns"}
_ROOTED = re.compile(r"[/\\]|~\w*[/\\]|[A-Za-z]:[/\\]")
_BREAKS_A_LINE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def without_paths(value: Any, name: str = "location") -> Any:
    """Of a path only its last part is kept. Names on the Hub and all other options stay as typed, on one line."""
    if isinstance(value, dict):
        return {key: without_paths(x, str(key).removeprefix("model.")) for key, x in value.items()}
    if isinstance(value, list):
        return [without_paths(x, name) for x in value]
    if not isinstance(value, str) or _PLAIN_NAME.fullmatch(value):
        return value
    if name in _LOCATIONS or (name not in _NEVER_LOCATIONS and _ROOTED.match(value)):
        value = PureWindowsPath(value).name  # splits at / and at \
    return _BREAKS_A_LINE.sub("?", value)


def code_span(text: str) -> str:
    """Markdown that shows any one line as it is."""
    if "`" not in text:
        return f"`{text}`"
    fence = max(re.findall("`+", text)) + "`"
    return f"{fence} {text} {fence}"


def train_command(options: Mapping[str, Any]) -> str:
    typed = {name: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for name, x in options.items()}
    return " ".join(["tricore train", *(f"--{name}={shlex.quote(x)}" for name, x in typed.items())])
