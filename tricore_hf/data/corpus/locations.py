"""Tells the names of Hub repositories from paths."""

import os
import re
from pathlib import Path

from tricore_hf.data.corpus.files import COMPRESSIONS, DATA_FORMATS, file_format


def is_hub_name(location: str) -> bool:
    """Whether it reads as `owner/name`, and not as a path, not even a mistyped one."""
    path = Path(location)
    is_shaped_so = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) is not None
    names_a_file = file_format(path) in DATA_FORMATS or path.suffix in COMPRESSIONS
    return is_shaped_so and not path.parent.is_dir() and not names_a_file


def absolute(location: str) -> str:
    """The name under which a file, a folder or a Hub repository is found from any working directory.

    Links are not followed: a link's name gives the format, and caches point it at a file without one.
    """
    return location if not location or is_hub_name(location) else os.path.abspath(os.path.expanduser(location))
