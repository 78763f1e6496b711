"""Export the tracks as a dataset."""

from pathlib import Path

import datasets

from tricore_hf.data.builders import DEFAULT_TRAIN_SIZE
from tricore_hf.data.export import export_tracks
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.hub import check_can_push, push


def run(
    *,
    output_dir: str,
    track: str | None = None,
    task: dict[str, int] | None = None,
    train_size: int = DEFAULT_TRAIN_SIZE,
    seed: int = 0,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Export the tracks as one Parquet dataset with a config for each.

    Args:
        output_dir: An empty or new folder.
        track: Export only this track.
        task: Changes to that track's task, as in `--task.gap 48`.
        train_size: Rows in each synthetic track's train split.
        seed: Seeds the train splits.
        push_to_hub: A Hub repository, as `user/name`, to publish the dataset in.
        public: Whether to create that repository public instead of private.
    """
    if task and track is None:
        raise ValueError("--task needs the --track that it changes.")
    if push_to_hub is not None:
        check_can_push(push_to_hub)
    tracks = list(TRACKS) if track is None else [track]
    datasets.disable_progress_bars()
    export_tracks(Path(output_dir), tracks, task or {}, train_size, seed)
    print(f"Wrote {', '.join(tracks)}. Read them with load_dataset({output_dir!r}, {tracks[0]!r}).")
    if push_to_hub is not None:
        print(push(output_dir, push_to_hub, public))
