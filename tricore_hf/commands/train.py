"""Train a model on a track or on text."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from jsonargparse import ArgumentParser

from tricore_hf.commands.common import format_metrics
from tricore_hf.train.recipe import Recipe, RunOptions


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Recipe, RunOptions]:
    parser.add_argument("--config", action="config", help="A YAML recipe. Options after it override it.")
    parser.add_class_arguments(Recipe)
    parser.add_class_arguments(RunOptions)
    given = parser.parse_args(arguments)
    if given.track is not None:  # the track sets the defaults, so the same arguments are read again over them
        parser.set_defaults(asdict(Recipe.for_track(given.track, given.model.architecture)))
        given = parser.parse_args(arguments)
    values = given.as_dict()
    values.pop("config")
    if values["text"] is not None:  # so that `tricore evaluate` finds it from any folder
        values["text"] = str(Path(values["text"]).expanduser().resolve())
    if values["dataset"] is not None and Path(values["dataset"]).exists():
        values["dataset"] = str(Path(values["dataset"]).resolve())
    options = RunOptions(**{field.name: values.pop(field.name) for field in fields(RunOptions)})
    return Recipe.from_dict(values), options


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    recipe, options = parse(parser, arguments)
    from accelerate import PartialState

    from tricore_hf.train.run import train

    record = train(recipe, options)
    summary = f"Trained {record['parameters']:,} parameters in {record['train_seconds']:.0f} s"
    PartialState().print(f"{summary}, saved in {options.output_dir}.\n{format_metrics(record['metrics'])}")
