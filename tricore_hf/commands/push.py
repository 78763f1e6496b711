"""Publish a trained run on the Hub."""

from tricore_hf.hub import push


def run(folder: str, repo_id: str, *, public: bool = False, baseline: str | None = None) -> None:
    """Publish a run's weights, config, tokenizer, code and card, or the tracks that `tricore data` exported.

    Args:
        folder: The folder of a finished run or of an export.
        repo_id: The repository, as `user/name`.
        public: Whether a new repository is public instead of private. An existing public one needs this too.
        baseline: A GPT-2 run on the same data, whose scores the published card shows beside the run's.
    """
    print(push(folder, repo_id, public, baseline))
