"""Which of a folder's files are read, and why the others are not."""

import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.files import DATA_FORMATS, file_format, uncompressed_name

# The names by which `load_dataset` knows a split.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_METADATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_NOT_DATA = "not a data format"


@dataclass
class Listing:
    """Files are named by their paths inside `root`."""

    root: Path
    files: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # why, and the name
    split: str | None = None

    def size(self, names: list[str]) -> int:
        return sum((self.root / x).stat().st_size for x in names)


def _walk(listing: Listing, folder: str, seen: set[Path]) -> Iterator[str]:
    """The visible files in the order of their names. Links are followed, but never into a folder twice or upwards."""
    for path in sorted((listing.root / folder).iterdir()):
        name = folder + path.name
        if path.name.startswith("."):
            listing.skipped.append(("hidden", name))
        elif path.is_file():
            yield name
        elif not path.is_dir():
            if file_format(path) in DATA_FORMATS and not path.exists():
                raise FileNotFoundError(f"{path} is a link to a file that is not there. Mend or remove it.")
            listing.skipped.append(("not a regular file", name))
        elif (target := path.resolve()) in seen or listing.root.resolve().is_relative_to(target):
            listing.skipped.append(("a link to a folder already read", name))
        elif any(path.glob("*.safetensors")):  # such as this very run's, which must not change what it reads
            listing.skipped.append(("a model's folder", name))
        else:
            seen.add(target)
            yield from _walk(listing, f"{name}/", seen)


def _is_included(name: str, patterns: str) -> bool:
    """A pattern with a slash is for the path inside the folder, and one without is for the file's name."""
    name = name.lower()
    for pattern in (x.strip().removeprefix("./") for x in patterns.lower().split(",")):
        subject = name if "/" in pattern else name.rpartition("/")[2]
        spellings = (pattern, pattern.replace("**/", ""))
        if any(fnmatchcase(x, spelling) for x in (subject, uncompressed_name(subject)) for spelling in spellings):
            return True
    return False


def _why_skipped(name: str, include: str | None) -> str | None:
    if include is not None:
        return None if _is_included(name, include) else "not in --text_include"
    if Path(name).name in _METADATA:
        return "metadata"
    return None if file_format(Path(name)) in DATA_FORMATS else _NOT_DATA


def _check_mostly_read(listing: Listing) -> None:
    """A few pictures or scripts beside the text are usual. Where the others dominate, they were probably meant."""
    others = [name for why, name in listing.skipped if why == _NOT_DATA]
    unpictured = [x for x in others if not (mimetypes.guess_type(x)[0] or "").startswith(("image", "audio", "video"))]
    read = listing.size(listing.files)
    are_many = len(others) > 4 * len(listing.files) and 10 * listing.size(others) > read
    if not listing.files or are_many or listing.size(unpictured) > read:
        formats = [file_format(Path(x)) for x in others]
        usual = max(sorted(set(formats)), key=formats.count, default=".txt")
        found = f"holds no data files, such as {', '.join(DATA_FORMATS)}"
        if listing.files:
            skipped = f"{counted(len(others), 'file')} that would be skipped, such as {others[0]}"
            found = f"holds mostly other formats: {counted(len(listing.files), 'data file')}, and {skipped}"
        raise ValueError(f'{listing.root} {found}. Choose what to read with --text_include, as in "*{usual}".')


def visible_files(folder: Path) -> list[str]:
    return list(_walk(Listing(folder), "", set()))


def list_folder(folder: Path, include: str | None) -> Listing:
    listing = Listing(folder)
    for name in _walk(listing, "", set()):
        if why := _why_skipped(name, include):
            listing.skipped.append((why, name))
        else:
            listing.files.append(name)
    if include is None:
        _check_mostly_read(listing)
    elif not listing.files:
        raise ValueError(f'No file in {folder} matches --text_include {include!r}. Give a pattern such as "*.py".')
    return listing


def _split_of(name: str) -> str | None:
    """A folder's name decides before the file's."""
    if shard := _SHARD.fullmatch(name):
        return shard[1]
    for part in name.split("/"):
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(^|[-._ \d])({words})($|[-._ \d])", part, re.IGNORECASE):
                return split
    return None


def splits_in(listing: Listing) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in listing.files:
        if split := _split_of(name):
            splits.setdefault(split, []).append(name)
    return splits


def is_divided(listing: Listing) -> bool:
    """Whether it is laid out as a dataset. `night train.txt` among other books is no split, nor is `test_a.py`."""
    splits = splits_in(listing)
    named = [x for names in splits.values() for x in names if file_format(Path(x)) in DATA_FORMATS]
    return "train" in splits and len(splits) > 1 and 2 * listing.size(named) > listing.size(listing.files)


def choose_split(listing: Listing, split: str) -> Listing:
    splits = splits_in(listing) or {"train": listing.files}
    aliases = (x for x, words in _SPLIT_WORDS.items() if split in words.split("|"))
    if (found := split if split in splits else next(aliases, None)) not in splits:
        raise ValueError(f"Cannot read {listing.root}: it has no split {split!r}. Choose one of {list(splits)}.")
    chosen = set(splits[found])
    others = [(f"not in the {found} split", x) for x in listing.files if x not in chosen]
    return Listing(listing.root, splits[found], listing.skipped + others, found)
