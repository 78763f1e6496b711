"""Train a model on a track or on text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import torch
from jsonargparse import ArgumentParser

from tricore_hf.commands.common import format_metrics
from tricore_hf.hub import check_can_push, push
from tricore_hf.train.recipe import Recipe, RunOptions


@dataclass(frozen=True)
class HubOptions:
    """Where to publish the finished model.

    Args:
        push_to_hub: A Hub repository, as `user/name`.
        public: Whether to create it public instead of private.
    """

    push_to_hub: str | None = None
    public: bool = False


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Recipe, RunOptions, HubOptions]:
    parser.add_argument("--config", action="config", help="A YAML recipe. Options after it override it.")
    parser.add_class_arguments(Recipe)
    parser.add_class_arguments(RunOptions)
    parser.add_class_arguments(HubOptions)
    given = parser.parse_args(arguments)
    if given.track is not None:  # the track sets the defaults, so the same arguments are read again over them
        parser.set_defaults(asdict(Recipe.for_track(given.track, given.model.architecture)))
        given = parser.parse_args(arguments)
    values = given.as_dict()
    values.pop("config")
    options = RunOptions(**{field.name: values.pop(field.name) for field in fields(RunOptions)})
    hub = HubOptions(**{field.name: values.pop(field.name) for field in fields(HubOptions)})
    return Recipe.from_dict(values), options, hub


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    recipe, options, hub = parse(parser, arguments)
    if hub.push_to_hub is not None:
        check_can_push(hub.push_to_hub)
    from accelerate import PartialState

    from tricore_hf.train.run import train

    record = train(recipe, options)
    # Resuming a finished run has set up no processes, and on CPUs they know their rank only when told to.
    if not PartialState(cpu=not torch.accelerator.is_available()).is_main_process:
        return
    summary = f"Trained {record['parameters']:,} parameters in {record['train_seconds']:.0f} s"
    print(f"{summary}, saved in {options.output_dir}.\n{format_metrics(record['metrics'])}")
    if hub.push_to_hub is not None:
        print(push(options.output_dir, hub.push_to_hub, hub.public))
