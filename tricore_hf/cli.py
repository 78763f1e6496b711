"""The `tricore` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from huggingface_hub.errors import StrictDataclassError
from transformers.utils import logging

from tricore_hf.commands.common import Parser
from tricore_hf.train.interrupts import Interrupted

COMMANDS = {
    "train": "train a model on a track or on text",
    "generate": "continue a prompt",
    "evaluate": "score a trained run",
    "inspect": "draw a model's gates on one input",
    "export": "export the decoding step to ONNX",
    "data": "export the tracks as a Parquet dataset",
    "push": "publish a trained run on the Hub",
}


def _dispatch(name: str, arguments: Sequence[str]) -> None:
    """A command's module has either `main`, which parses for itself, or `run`, whose signature gives its options."""
    command = importlib.import_module(f"tricore_hf.commands.{name}")
    parser = Parser(prog=f"tricore {name}")
    if hasattr(command, "main"):
        command.main(parser, arguments)
    else:
        parser.add_function_arguments(command.run, as_positional=True)
        command.run(**parser.parse_args(arguments))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tricore", description="Train and run TriCore models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments = sys.argv[1:] if arguments is None else arguments
    name = parser.parse_args(arguments[:1]).command
    logging.disable_progress_bar()
    try:
        _dispatch(name, arguments[1:])
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except (OSError, ValueError, FloatingPointError, MemoryError, StrictDataclassError) as error:
        sys.exit(f"tricore {name}: error: {error}")
