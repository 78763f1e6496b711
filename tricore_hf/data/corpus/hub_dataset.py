"""Dataset repositories, on the Hub or in a folder with a card, streamed through `datasets`."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.repocard import metadata_load
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.files import naming_errors
from tricore_hf.data.corpus.rows import ROWS_PER_READ, Row, arrow_rows


def hub_revision(name: str) -> str:
    """The dataset's newest commit. A busy Hub is asked again. With no network, a mistyped path must fail at once."""
    try:
        url = f"{constants.ENDPOINT}/api/datasets/{name}"
        response = http_backoff("GET", url, headers=build_hf_headers(), timeout=10, retry_on_exceptions=())
        hf_raise_for_status(response)
        return response.json()["sha"]
    except RepositoryNotFoundError as error:
        cause = "has no such dataset. If it is private, log in with `hf auth login`."
        raise ValueError(f"there is no such file or folder, and the Hub {cause}") from error
    except Exception as error:
        raise ValueError(f"there is no such file or folder, and the Hub could not be asked for it: {error}") from error


def declares_configs(folder: Path) -> bool:
    """Whether the folder has a dataset card that says which files belong to which split."""
    card = folder / "README.md"
    if not card.is_file() or b"\nconfigs:" not in card.read_bytes():
        return False
    with naming_errors(card):
        return "configs" in (metadata_load(card) or {})


def dataset_rows(repository: str, config: str | None, account: Account) -> Iterator[Row]:
    """The rows of the account's split and revision. A path must be absolute: a bare `json` would name a loader."""
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise ValueError("a dataset repository needs the datasets library: pip install datasets") from error

    dataset = load_dataset(repository, config, split=account.split, revision=account.revision, streaming=True)
    account.config = dataset.config_name
    yield from arrow_rows(dataset.with_format("arrow").iter(ROWS_PER_READ))  # as Arrow, images are not decoded
