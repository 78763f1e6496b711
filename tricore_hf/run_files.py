"""The files that mark a folder as a training run's, and what they tell someone who loads its model."""

import sys
from pathlib import Path

RECORD_NAME = "run.json"
CHECKPOINT_NAME = "checkpoint.safetensors"


def notify(message: str) -> None:
    """Tell the user something that is not a command's result."""
    print(message, file=sys.stderr)


def check_not_stopped(run: str | Path) -> None:
    if Path(run, CHECKPOINT_NAME).exists() and not Path(run, RECORD_NAME).exists():
        raise FileNotFoundError(f"The run in {run} has not finished. Go on with it: tricore train … --resume.")


def say_which_model(run: str | Path) -> None:
    """While a run is being replaced or extended, its folder holds two models."""
    check_not_stopped(run)
    if Path(run, CHECKPOINT_NAME).exists():
        notify(f"Using the earlier, finished model in {run}. A newer run there has not finished: --resume goes on.")
