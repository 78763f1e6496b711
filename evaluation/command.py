"""Makes a command of a function, with the options that its signature and docstring describe."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from jsonargparse import ArgumentParser


def run_command(program: str, function: Callable[..., None]) -> None:
    parser = ArgumentParser(prog=f"python -m evaluation.{program}")
    parser.add_function_arguments(function, as_positional=True)
    switches = [f"--{name}" for name, default in parser.get_defaults().items() if isinstance(default, bool)]
    words = sys.argv[1:]
    for place, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
        if word in switches and following.lower() not in ("true", "false"):
            words[place] += "=true"
    try:
        function(**parser.parse_args(words))
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError, FloatingPointError, MemoryError) as error:
        sys.exit(f"{parser.prog}: error: {error}")


def check_names(kind: str, given: Iterable[Any] | None, known: Collection[str]) -> None:
    if unknown := [name for name in given or () if name not in known]:
        raise ValueError(f"There is no {kind} {unknown[0]!r}. Choose from {', '.join(known)}.")
