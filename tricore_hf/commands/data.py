"""Export the tracks as a dataset."""

from pathlib import Path


def run(
    *,
    output_dir: str,
    track: str | None = None,
    task: dict[str, int] | None = None,
    train_size: int | None = None,
    seed: int = 0,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Export the tracks as one Parquet dataset with a config for each.

    Args:
        output_dir: An empty or new folder.
        track: Export only this track.
        task: Changes to that track's task, as in `--task.gap 48`.
        train_size: Rows in each synthetic track's train split. By default 50,000.
        seed: Seeds the train splits.
        push_to_hub: A Hub repository, as `user/name`, to publish the dataset in.
        public: Whether to create that repository public instead of private.
    """
    import datasets

    from tricore_hf.data.builders import DEFAULT_TRAIN_SIZE
    from tricore_hf.data.export import export_tracks
    from tricore_hf.data.tasks.tracks import TRACKS
    from tricore_hf.hub import check_can_push, push

    if not output_dir:  # as from an unset shell variable, which must not mean the working directory
        raise ValueError("--output_dir is empty.")
    if task and track is None:
        raise ValueError("--task needs the --track that it changes.")
    if push_to_hub is not None:
        check_can_push(push_to_hub)
    tracks = list(TRACKS) if track is None else [track]
    datasets.disable_progress_bars()
    folder = Path(output_dir).expanduser()
    export_tracks(folder, tracks, task or {}, DEFAULT_TRAIN_SIZE if train_size is None else train_size, seed)
    print(f"Wrote {', '.join(tracks)}. Read them with load_dataset({str(folder)!r}, {tracks[0]!r}).")
    if push_to_hub is not None:
        print(push(output_dir, push_to_hub, public))
