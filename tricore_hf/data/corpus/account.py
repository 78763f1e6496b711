"""What was read and what was not. Every file and row is read, counted here as skipped, or refused by name."""

from dataclasses import dataclass, field
from typing import Any

_EXAMPLES = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class Account:
    """Filled in while a corpus is read. Its fields are plain JSON."""

    location: str = ""
    hub_id: str | None = None
    revision: str | None = None
    config: str | None = None
    split: str | None = None
    digest: str = ""  # of the data and how it was read, whatever the tokenizer
    files: int = 0
    columns: list[str] = field(default_factory=list)
    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    is_cut_short: bool = False  # by a token limit; `files` and the skipped rows then include a little read-ahead
    skipped_rows: dict[str, int] = field(default_factory=dict)
    skipped_files: dict[str, dict[str, Any]] = field(default_factory=dict)

    def skip_row(self, why: str) -> None:
        self.skipped_rows[why] = self.skipped_rows.get(why, 0) + 1

    def skip_file(self, why: str, name: str) -> None:
        skipped = self.skipped_files.setdefault(why, {"count": 0, "examples": []})
        skipped["count"] += 1
        if skipped["count"] <= _EXAMPLES:
            skipped["examples"].append(name)

    def describe(self, unit: str = "document") -> str:
        named = [f"{kind} {x}" for kind, x in (("config", self.config), ("split", self.split)) if x]
        named += [f"column {x!r}" for x in self.columns]
        sizes = [counted(self.files, "file")] if self.files else []
        sizes += [counted(self.documents, unit), counted(self.bytes, "byte")]
        sizes += [counted(self.tokens, "token")] if self.tokens else []
        origin = self.location + (f" ({', '.join(named)})" if named else "")
        lines = [f"Read {origin}: {', '.join(sizes)}{', up to the token limit' if self.is_cut_short else ''}."]
        for why, skipped in self.skipped_files.items():
            examples = ", ".join(skipped["examples"] + ["…"] * (skipped["count"] > _EXAMPLES))
            lines.append(f"  Skipped {counted(skipped['count'], 'file')} ({why}): {examples}")
        lines += [f"  Skipped {counted(count, 'row')} ({why})" for why, count in self.skipped_rows.items()]
        return "\n".join(lines)
