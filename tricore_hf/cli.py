"""The `tricore` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tricore_hf import __version__
from tricore_hf.commands.parser import Parser, errors_as_messages, run_command

COMMANDS = {
    "train": "train a model on text, on examples or on a generated task",
    "generate": "continue a prompt",
    "score": "find the unexpected lines in a log or any text",
    "serve": "serve a model with OpenAI's API",
    "evaluate": "score a model on held-out data, a text or examples",
    "compare": "set runs side by side",
    "inspect": "draw a model's gates on one input",
    "export": "export a model to ONNX",
    "data": "export the generated tasks as a Parquet dataset",
    "push": "publish a model or that dataset on the Hub",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tricore", description="Train and run TriCore models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments = sys.argv[1:] if arguments is None else arguments
    name = parser.parse_args(arguments[:1]).command
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # Transformers would draw one for every model it loads
    # A command's module has either `main`, which parses for itself, or `run`, whose signature gives its options.
    command, program = importlib.import_module(f"tricore_hf.commands.{name}"), f"tricore {name}"
    if hasattr(command, "main"):
        with errors_as_messages(program):
            command.main(Parser(prog=program), arguments[1:])
    else:
        run_command(program, command.run, arguments[1:])
