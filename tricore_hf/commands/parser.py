"""Turns a command's signature into options, and the errors that a user can mend into one line."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jsonargparse import ArgumentParser

from tricore_hf.train.interrupts import Interrupted

_CLOSED_PIPE = 141  # the status of a process that SIGPIPE ends


class Parser(ArgumentParser):
    """A parser whose boolean options also work bare: `--overwrite` means `--overwrite true`."""

    def add_argument(self, *names: Any, **settings: Any) -> Any:
        action = super().add_argument(*names, **settings)
        if settings.get("type") is bool:
            action.nargs, action.const = "?", "true"
        return action


@contextmanager
def errors_as_messages(program: str) -> Iterator[None]:
    """End the process with one line, not a traceback, for the errors that a user can mend."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`, which has read all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or flushing at exit would fail again
        sys.exit(_CLOSED_PIPE)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        from huggingface_hub.errors import StrictDataclassError

        if not isinstance(error, OSError | ValueError | FloatingPointError | MemoryError | StrictDataclassError):
            raise
        sys.exit(f"{program}: error: {error}")


def run_command(program: str, function: Callable[..., None], arguments: Sequence[str] | None = None) -> None:
    """Call a function with the options that its signature and docstring describe."""
    parser = Parser(prog=program)
    parser.add_function_arguments(function, as_positional=True)
    with errors_as_messages(program):
        function(**parser.parse_args(arguments))
