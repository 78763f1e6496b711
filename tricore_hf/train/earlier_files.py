"""Tells a replaced run's files from those that the user has added or edited since, and keeps the user's."""

import itertools
import json
import shutil
from pathlib import Path

from tricore_hf.publishing_tricore import MODEL_FILES, OTHER_WEIGHTS, TOKENIZER_FILES, files_in
from tricore_hf.run_files import notify
from tricore_hf.scores_tricore import CARD_NAME, card_bytes, card_for, read_card
from tricore_hf.train.files import file_digest
from tricore_hf.train.record import Record

NEW_CARD_NAME = "README.new.md"


class EarlierFiles:
    """The files that a finished run replaces, or removes because they would be loaded with its model."""

    def __init__(self, folder: Path, earlier_record: Path, record: Record) -> None:
        self.folder, self.record, self.record_path = folder, record, earlier_record
        self.earlier = json.loads(earlier_record.read_bytes()) if earlier_record.exists() else {"files": []}
        listed = {*record["files"], *self.earlier["files"]}
        # Names are taken from the folder, because those in a record could lead out of it.
        present = [name for name in files_in(folder, "*", *TOKENIZER_FILES) if name in listed]
        self.names = {*present, *files_in(folder, NEW_CARD_NAME, *MODEL_FILES, *TOKENIZER_FILES, *OTHER_WEIGHTS)}
        self.stale = self.names - set(record["files"])

    def _is_users(self, name: str) -> bool:
        path, digests = self.folder / name, self.earlier.get("file_digests")
        if file_digest(path) in (*self.record["file_digests"].values(), *(digests or {}).values()):
            return False
        # Version 0.1 recorded no digests. It wrote its record last.
        is_listed = digests is None and name in self.earlier["files"]
        return not (is_listed and path.stat().st_mtime_ns <= self.record_path.stat().st_mtime_ns)

    def keep_users_work(self, scratch: Path) -> None:
        """Copy added and edited files to a new subfolder. An edited card also stays, without its scores."""
        users = {name for name in self.names if self._is_users(name)}
        if CARD_NAME in users:
            (scratch / CARD_NAME).rename(scratch / NEW_CARD_NAME)
            card = card_for(self.record["weights_digest"], read_card(self.folder / CARD_NAME))
            (scratch / CARD_NAME).write_bytes(card_bytes(card))
            self.stale.discard(NEW_CARD_NAME)
            notify(f"Your edited {CARD_NAME} stays, less other weights' scores. This run's card is {NEW_CARD_NAME}.")
        elif CARD_NAME in self.names and "file_digests" not in self.earlier and self.earlier["files"]:
            users.add(CARD_NAME)  # copying a folder changes the times, so it may have been edited after all
        if users:
            kept = next(path for i in itertools.count(1) if not (path := self.folder / f"kept-{i}").exists())
            for name in users:
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.folder / name, kept / name)
            notify(f"Kept copies of {', '.join(sorted(users))} in {kept}, since they may hold your own work.")
