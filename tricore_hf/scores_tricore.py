"""Keeps the scores on a run's card only while the weights beside it are those that were scored.

A card is handled as text, so that the rest of it stays exactly as its owner wrote it.
"""

import re
from pathlib import Path

CARD_NAME = "README.md"
_DIGEST = re.compile(r"""^weights_digest: *['"]?(\w+).*\n""", re.MULTILINE)
_INDEX = re.compile(r"^model-index:.*\n(?:(?: |- ).*\n)*", re.MULTILINE)
_TABLE = re.compile(r"^\| *Held-out score *\|.*(?:\n\|.*)*", re.MULTILINE)
_CHANGED = "**No scores: the weights have changed since they were scored.** This card describes the earlier weights."
_UNKNOWN = "**No scores: those of the training run that this card describes are not known to hold for these weights.**"


def read_card(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def card_bytes(card: str) -> bytes:
    return card.encode(errors="surrogateescape")


def has_scores(card: str) -> bool:
    """Whether it has those of a `tricore train` run. Other cards are their authors' business."""
    return bool(_DIGEST.search(card) or _TABLE.search(card))


def scored_digest(card: str) -> str | None:
    """The digest of the weights that the card's scores belong to. Cards of version 0.1 have none."""
    return found[1] if (found := _DIGEST.search(card)) else None


def card_for(digest: str | None, card: str, assumed: str | None = None) -> str:
    """The card as it may stand beside the weights of this digest. One that names no digest is of `assumed`."""
    scored = scored_digest(card) or assumed
    if not has_scores(card) or (scored is not None and scored == digest):
        return card
    return _TABLE.sub(_CHANGED if scored else _UNKNOWN, _INDEX.sub("", _DIGEST.sub("", card)))


def naming(repo_id: str, card: str) -> str:
    """The card, with examples that load from the repository."""
    return re.sub(r'^(source = "|tricore generate )[^"\s]+', lambda line: line[1] + repo_id, card, flags=re.MULTILINE)
