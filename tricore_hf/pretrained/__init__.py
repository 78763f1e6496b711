"""Finds the checkpoints that come with the package: any that are saved in subfolders of this one."""

from pathlib import Path

_FOLDER = Path(__file__).parent
SHIPPED = tuple(sorted(config.parent.name for config in _FOLDER.glob("*/config.json")))


def pretrained_path(name: str) -> str:
    """The folder of a shipped checkpoint, for `from_pretrained`."""
    if name not in SHIPPED:
        raise ValueError(f"There is no shipped checkpoint {name!r}. The package has {', '.join(SHIPPED) or 'none'}.")
    return str(_FOLDER / name)
