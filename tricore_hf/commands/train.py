"""Train a model on text, on examples or on a track."""

from collections.abc import Sequence
from dataclasses import fields

from jsonargparse import ArgumentParser

from tricore_hf.commands.printing import format_metrics
from tricore_hf.run_files import notify
from tricore_hf.train.model_recipe import check_are_settings
from tricore_hf.train.presets import make_recipe, overridden
from tricore_hf.train.protocols import Settings
from tricore_hf.train.recipe import HubOptions, Recipe, RunOptions
from tricore_hf.train.recipe_files import SHIPPED_RECIPES, add_options, read_recipe_file


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Recipe, RunOptions, HubOptions]:
    parser.usage = "%(prog)s (--text | --examples | --track | --config) NAME --output_dir FOLDER [options]"
    parser.description = "Train a model on your --text, on your --examples, or on a generated task (--track)."
    about = f"A YAML file of options, or one of {', '.join(SHIPPED_RECIPES)}. The command line overrides it."
    parser.add_argument("--config", action="append", help=about)
    add_options(parser)
    typed = parser.parse_args(arguments, defaults=False).as_dict()
    if "steps" in typed and typed.get("minutes") is not None:
        raise ValueError("Give --steps or --minutes, not both.")
    given: Settings = {}
    for layer in (*map(read_recipe_file, typed.pop("config", [])), typed):
        given = overridden(given, layer)
    if "output_dir" not in given:
        raise ValueError("Give --output_dir, the folder to save the model in.")

    def taken(group: type) -> Settings:
        return {x.name: given.pop(x.name) for x in fields(group) if x.name in given}

    options, hub = RunOptions(**taken(RunOptions)), HubOptions(**taken(HubOptions))
    if options.resume:
        from tricore_hf.train.run import stored_recipe

        if (stored := stored_recipe(options)) is not None:
            return make_recipe(stored, **given), options, hub
    check_are_settings(typed.get("model", {}), given["model"].get("architecture", "tricore"))
    return make_recipe(**given), options, hub


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    recipe, options, hub = parse(parser, arguments)
    from accelerate import PartialState

    from tricore_hf.devices import pick_device
    from tricore_hf.hub import check_can_push, push
    from tricore_hf.train.run import train

    if hub.push_to_hub is not None:
        check_can_push(hub.push_to_hub)
    record = train(recipe, options, say=notify)
    # Resuming a finished run has set up no processes, and on CPUs they know their rank only when told to.
    if not PartialState(cpu=pick_device(options.device).type == "cpu").is_main_process:
        return
    summary = f"Trained {record['parameters']:,} parameters in {record['train_seconds']:.0f} s"
    print(f"{summary}, saved in {options.output_dir}.\n{format_metrics(record['metrics'])}")
    if hub.push_to_hub is not None:
        print(push(options.output_dir, hub.push_to_hub, hub.public))
