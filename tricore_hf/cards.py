"""Model cards."""

from pathlib import Path
from typing import Any


def write_model_card(record: dict[str, Any], folder: Path) -> None:
    """Write README.md beside a saved model."""
