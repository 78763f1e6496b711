"""The folder that a run writes to."""

import os
import tempfile
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tricore_hf.train.recipe import RunOptions
from tricore_hf.train.record import RECORD_NAME, Record, write_record


def claim(options: RunOptions) -> None:
    """Make the folder, or refuse before any time is spent."""
    folder = Path(options.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / RECORD_NAME).exists():
        if not options.overwrite:
            raise FileExistsError(f"{folder} already holds a run. Choose another --output_dir, or add --overwrite.")
    elif any(folder.iterdir()):
        raise FileExistsError(f"{folder} holds files that are not a run's. Choose an empty or new --output_dir.")
    with tempfile.TemporaryFile(dir=folder):
        pass


def publish(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, record: Record) -> None:
    """Save the finished run. A run that it replaces stays whole until every new file is on the disk."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        for file in Path(staging).iterdir():
            os.replace(file, folder / file.name)
    write_record(record, folder / RECORD_NAME)
