"""The folder that a run writes to: a checkpoint while it trains, and then the model, its card and its record."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tricore_hf.digest_tricore import folder_digest
from tricore_hf.publishing_tricore import digest_if_any, files_in
from tricore_hf.run_files import CHECKPOINT_NAME, RECORD_NAME
from tricore_hf.scores_tricore import CARD_NAME
from tricore_hf.train.card import render_card
from tricore_hf.train.checkpoint import is_foreign, read_header
from tricore_hf.train.earlier_files import EarlierFiles
from tricore_hf.train.files import STAGING_PREFIX, file_digest, staging
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.record import Record, read_record

_LOCK_NAME = f"{STAGING_PREFIX}lock"
# The record is absent while files are replaced. After a crash, this copy tells the earlier run's from the user's.
_REPLACED_RECORD_NAME = f"{STAGING_PREFIX}replaced.json"


class RunFolder:
    """Refuses, on creation, a folder that the options do not allow the run to write to."""

    def __init__(self, options: RunOptions) -> None:
        self.path = path = Path(options.output_dir).expanduser()
        self.checkpoint = path / CHECKPOINT_NAME
        self._options, self._found = options, self._look()
        self.record = read_record(path) if (path / RECORD_NAME).exists() else None
        self.is_unfinished = self.checkpoint.exists() and not is_foreign(self.checkpoint)
        if self.is_unfinished or self.record is not None:
            if not (options.overwrite or options.resume):
                how = "add --resume to go on with it" if self.is_unfinished else "choose another --output_dir"
                raise FileExistsError(f"{path} already holds a run. Either {how}, or add --overwrite to replace it.")
            if self.checkpoint.exists() and not self.is_unfinished:
                raise FileExistsError(f"{self.checkpoint} is not a run's, and training needs that name. Move it away.")
        elif path.exists() and any(not x.name.startswith(".") for x in path.iterdir()):
            raise FileExistsError(f"{path} holds files that are not a run's. Choose an empty or new --output_dir.")

    def _look(self) -> list[int | None]:
        return [x.stat().st_mtime_ns if x.exists() else None for x in (self.checkpoint, self.path / RECORD_NAME)]

    @property
    def parent(self) -> Record:
        """The name and the digest of the model that a fine-tuning run in the folder began from."""
        return (read_header(self.checkpoint)["progress"] if self.is_unfinished else self.record or {})["parent"]

    def current_record(self) -> Record:
        """The finished run's record, unless its scores are of weights that have since been replaced."""
        record = read_record(self.path)
        if record.get("weights_digest") not in (None, digest_if_any(self.path)):
            raise ValueError(
                f"Cannot resume: the weights in {self.path} have changed since its run finished. Score them with "
                "`tricore evaluate`, or train them further with --init_from."
            )
        return record

    def continues(self, recipe: Recipe, data_fingerprint: str, parent: Record | None) -> bool:
        """Whether the checkpoint is this very run's, as when a stopped --overwrite command is repeated."""
        if not self.is_unfinished:
            return False
        try:
            header = read_header(self.checkpoint)
            recipe.check_continues(Recipe.from_dict(header["recipe"]))
        except ValueError:  # another run, or a damaged one, and so what --overwrite asks to replace
            return False
        has_same_parent = parent is None or parent["digest"] == self.parent["digest"]
        return bool(has_same_parent and header["data_fingerprint"] == data_fingerprint)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and clear away what a killed one was writing."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_NAME).acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"Another run is writing to {self.path} right now.") from None
        with lock:
            if self._look() != self._found:
                raise FileExistsError(f"Another run has written to {self.path} since this one started.")
            for leftover in self.path.glob(f"{STAGING_PREFIX}*/"):
                shutil.rmtree(leftover)
            yield

    def publish(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, record: Record) -> None:
        """Save the finished run, and put its files and their digests in the record.

        A run that it replaces stays whole until every new file is on the disk. The checkpoint goes last, so that
        --resume can finish the job from any point. Nothing that the user has added or edited is lost.
        """
        replaced = self.path / _REPLACED_RECORD_NAME
        with staging(self.path, seal=RECORD_NAME) as scratch:
            if (self.path / RECORD_NAME).exists():
                shutil.copy2(self.path / RECORD_NAME, scratch / replaced.name)
                (scratch / replaced.name).replace(replaced)
            model.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            record["weights_digest"] = folder_digest(scratch)
            render_card(record).save(scratch / CARD_NAME)
            record["files"] = files_in(scratch, "**/*")
            record["file_digests"] = {name: file_digest(scratch / name) for name in record["files"]}
            (scratch / RECORD_NAME).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
            earlier = EarlierFiles(self.path, replaced, record)
            earlier.keep_users_work(scratch)
        for name in earlier.stale:
            (self.path / name).unlink(missing_ok=True)
        self.checkpoint.unlink()
        replaced.unlink(missing_ok=True)
