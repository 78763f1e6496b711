"""Publish a model on the Hub."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_function_arguments(run, as_positional=True, skip={"baseline"})
    about = "A run of another architecture on the same data, whose scores the published card shows too. Repeatable."
    parser.add_argument("--baseline", action="append", help=about)
    run(**parser.parse_args(arguments))


def run(folder: str, repo_id: str, *, public: bool = False, baseline: Sequence[str] | None = None) -> None:
    """Publish a model's weights, config, tokenizer, code and card, or the tracks that `tricore data` exported.

    Args:
        folder: A finished run, any Transformers folder, or an export of the tracks.
        repo_id: The repository, as `user/name`.
        public: Whether a new repository is public instead of private. An existing public one needs this too.
    """
    from tricore_hf.hub import push

    print(push(folder, repo_id, public, baseline))
