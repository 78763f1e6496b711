"""Publishes runs and exported tracks on the Hub."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from tricore_hf.cards import model_card
from tricore_hf.publishing_tricore import CARD_NAME, naming
from tricore_hf.train.record import RECORD_NAME, read_record


def check_can_push(repo_id: str) -> None:
    """What can be known without the network, before any time is spent."""
    validate_repo_id(repo_id)
    if get_token() is None:
        raise PermissionError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: str | Path, repo_id: str, public: bool = False, baseline: str | Path | None = None) -> str:
    """Publish a finished run or an export of the tracks in one commit, and say where it is. The folder is only read."""
    check_can_push(repo_id)
    folder = Path(folder).expanduser().absolute()
    repo_type, names = _contents(folder)
    retry = ["tricore", "push", str(folder), repo_id, *["--public"] * public]
    if baseline is None:
        card = (folder / CARD_NAME).read_text(encoding="utf-8")
    else:
        baseline = Path(baseline).expanduser().absolute()
        card = str(model_card(read_record(folder), read_record(baseline)))
        retry += ["--baseline", str(baseline)]
    files = [CommitOperationAdd(name, folder / name) for name in names if name != CARD_NAME]

    api = HfApi()
    try:
        url = api.create_repo(repo_id, repo_type=repo_type, private=not public, exist_ok=True)
        private = api.repo_info(url.repo_id, repo_type=repo_type).private
        if private or public:
            files.append(CommitOperationAdd(CARD_NAME, naming(url.repo_id, card).encode()))
            api.create_commit(url.repo_id, files, repo_type=repo_type, commit_message=f"Upload {repo_type}")
            return f"Pushed to {url}, which is {'private' if private else 'public'}."
    except Exception as error:  # the two supported versions of huggingface_hub raise different HTTP clients' errors
        raise ConnectionError(
            f"The push failed: {error}\nNothing in {folder} was lost. To try again:\n{shlex.join(retry)}"
        ) from error
    raise PermissionError(
        f"{url} already exists and is public, so nothing was uploaded. Name another repository or, to publish there:\n"
        f"{shlex.join([*retry, '--public'])}"
    )


def _contents(folder: Path) -> tuple[str, Iterable[str]]:
    """The kind of repository, and the only files that may leave the folder."""
    if not (folder / RECORD_NAME).exists():
        from tricore_hf.data.export import exported_files

        if names := exported_files(folder):
            return "dataset", names
    return "model", read_record(folder)["files"]
