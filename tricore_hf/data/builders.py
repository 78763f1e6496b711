"""The tracks as `datasets` builders."""

import platform
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import pyarrow as pa
import torch

from tricore_hf.data.source_code import python_source
from tricore_hf.data.tasks.task import Samples, stream_seed
from tricore_hf.data.tasks.tracks import SOURCE_CODE_CONTEXT, get_task, track_task
from tricore_hf.data.tokenizers import byte_tokenizer, task_tokenizer
from tricore_hf.loss_tricore import IGNORED_LABEL

# Part of the cache's key: raise it whenever a generator's output changes.
GENERATOR_VERSION = "1.0.0"
DEFAULT_TRAIN_SIZE = 50_000
SPLITS = ("train", "validation", "test")
_BLOCK = 4096


def _with_labels(samples: Samples) -> Samples:
    """Transformers' `labels` stand one place after the position that predicts them."""
    targets = samples.pop("targets")
    if (targets[:, -1] != IGNORED_LABEL).any():
        raise ValueError("`labels` cannot hold a target at a task's last position. Add a token after it.")
    return samples | {"labels": targets.roll(1, 1)}


class TrackBuilder(datasets.ArrowBasedBuilder):
    """A track's train, validation and test splits, from separate random streams.

    Rows hold `input_ids`, `labels` as Transformers shifts them, the readable `text`, the `task`, and for mutation the
    columns that its metric needs. The validation and test splits are the samples that `tricore train` is scored on.

    Args:
        track: The track's name.
        task: Changes to its task's parameters.
        train_size: Rows in the train split of a synthetic track.
        seed: Seeds that split.
        settings: Passed to `datasets`, such as `cache_dir`.
    """

    VERSION = datasets.Version(GENERATOR_VERSION)

    def __init__(
        self,
        track: str,
        task: Mapping[str, int] | None = None,
        train_size: int = DEFAULT_TRAIN_SIZE,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if train_size < 1 or seed < 0:
            raise ValueError(f"train_size must be at least 1 and seed at least 0, got {train_size} and {seed}.")
        self.task = get_task(track, task) if task or track_task(track) else None
        self.train_size, self.seed = train_size, seed
        self.tokenizer = task_tokenizer(self.task) if self.task else byte_tokenizer()
        # Everything that decides the rows names the cache's folder, or stale rows would be served.
        identity = (repr(self.task), train_size, seed, platform.python_version(), torch.__version__)
        config_id = f"{track}-{datasets.fingerprint.Hasher.hash(identity)}"
        super().__init__(dataset_name="tricore_tracks", config_name=track, config_id=config_id, **settings)

    def _info(self) -> datasets.DatasetInfo:
        ids = datasets.List(datasets.Value("int32"))
        columns = {"input_ids": ids, "labels": ids, "text": datasets.Value("string"), "task": datasets.Value("string")}
        if self.task and "hot" in self.task.sample(1, 0):
            columns |= {"hot": datasets.List(datasets.Value("bool")), "earlier_values": datasets.List(ids)}
        return datasets.DatasetInfo(features=datasets.Features(columns))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(split, {"split": split}) for split in SPLITS]

    def _blocks(self, split: str) -> Iterator[Samples]:
        if self.task is None:
            source = torch.tensor(python_source()[split])
            for rows in source.unfold(0, SOURCE_CODE_CONTEXT, SOURCE_CODE_CONTEXT).split(_BLOCK):
                yield {"input_ids": rows, "labels": rows}
        elif split != "train":
            yield _with_labels(self.task.held_out(split))
        else:
            for index, start in enumerate(range(0, self.train_size, _BLOCK)):
                block = self.task.sample(_BLOCK, stream_seed(self.seed, "train", index))
                yield _with_labels({name: x[: self.train_size - start] for name, x in block.items()})

    def _generate_tables(self, split: str) -> Iterator[tuple[Any, pa.Table]]:
        for index, block in enumerate(self._blocks(split)):
            columns = {name: x.tolist() for name, x in block.items()}
            columns["text"] = self.tokenizer.backend_tokenizer.decode_batch(columns["input_ids"])
            columns["task"] = [repr(self.task) if self.task else "source code"] * len(columns["text"])
            yield datasets.builder.Key(0, index), pa.table(columns, schema=self.info.features.arrow_schema)


def load_track(track: str, streaming: bool = False, **settings: Any) -> Any:
    """A track's splits as a `DatasetDict`, or an `IterableDatasetDict` that stores nothing. See `TrackBuilder`."""
    builder = TrackBuilder(track, **settings)
    if streaming:
        return builder.as_streaming_dataset()
    builder.download_and_prepare()
    return builder.as_dataset()
