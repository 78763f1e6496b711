"""The folder that a run writes to: a checkpoint while it trains, and then the model, its card and its record."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tricore_hf.cards import write_model_card
from tricore_hf.train.checkpoint import is_foreign
from tricore_hf.train.files import STAGING_PREFIX, staging
from tricore_hf.train.recipe import RunOptions
from tricore_hf.train.record import CHECKPOINT_NAME, RECORD_NAME, Record, read_record

_LOCK_NAME = f"{STAGING_PREFIX}lock"


class RunFolder:
    """Refuses, on creation, a folder that the options do not allow the run to write to."""

    def __init__(self, options: RunOptions) -> None:
        self.path = path = Path(options.output_dir).expanduser()
        self.checkpoint = path / CHECKPOINT_NAME
        self._found = self._look()
        self.record = read_record(path) if (path / RECORD_NAME).exists() else None
        self.is_unfinished = self.checkpoint.exists() and not is_foreign(self.checkpoint)
        if self.is_unfinished or self.record is not None:
            if not (options.overwrite or options.resume):
                how = "add --resume to go on with it" if self.is_unfinished else "choose another --output_dir"
                raise FileExistsError(f"{path} already holds a run. Either {how}, or add --overwrite to replace it.")
        elif path.exists() and any(not x.name.startswith(".") for x in path.iterdir()):
            raise FileExistsError(f"{path} holds files that are not a run's. Choose an empty or new --output_dir.")

    def _look(self) -> list[int | None]:
        return [x.stat().st_mtime_ns if x.exists() else None for x in (self.checkpoint, self.path / RECORD_NAME)]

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
        """Save the finished run, and list its files in the record.

        A run that it replaces stays whole until every new file is on the disk. The checkpoint goes last, so that
        --resume can finish the job from any point.
        """
        with staging(self.path, seal=RECORD_NAME) as scratch:
            model.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            write_model_card(record, scratch)
            record["files"] = sorted(file.name for file in scratch.iterdir())
            (scratch / RECORD_NAME).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        for file in self.path.iterdir():
            if self.record is not None and file.name in self.record["files"] and file.name not in record["files"]:
                file.unlink()
        self.checkpoint.unlink()
