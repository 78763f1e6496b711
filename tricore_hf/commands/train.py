"""Train a model on a track or on text."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

import torch
from jsonargparse import ArgumentParser

from tricore_hf.commands.common import format_metrics
from tricore_hf.data.corpus import absolute
from tricore_hf.hub import check_can_push, push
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
    for name in ("text", "validation_text"):  # so that `tricore evaluate` finds them from any folder
        if values[name] is not None:
            values[name] = absolute(values[name])
    for name in ("dataset", "tokenizer"):
        if values[name] is not None and Path(values[name]).expanduser().exists():
            values[name] = absolute(values[name])
    options = RunOptions(**{field.name: values.pop(field.name) for field in fields(RunOptions)})
    return Recipe.from_dict(values), options


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    recipe, options = parse(parser, arguments)
    if options.push_to_hub is not None:
        check_can_push(options.push_to_hub)
    from accelerate import PartialState

    from tricore_hf.train.run import train

    record = train(recipe, options)
    # Resuming a finished run has set up no processes, and on CPUs they know their rank only when told to.
    if not PartialState(cpu=not torch.accelerator.is_available()).is_main_process:
        return
    summary = f"Trained {record['parameters']:,} parameters in {record['train_seconds']:.0f} s"
    print(f"{summary}, saved in {options.output_dir}.\n{format_metrics(record['metrics'])}")
    if options.push_to_hub is not None:
        print(push(options.output_dir, options.push_to_hub, options.public))
