"""Publishes models and exported tracks on the Hub."""

import json
import math
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import get_token
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from tricore_hf.cards import model_card
from tricore_hf.digest_tricore import folder_digest
from tricore_hf.loading import load_model, locate
from tricore_hf.publishing_tricore import (
    CONFIG_FILES,
    MODEL_FILES,
    TOKENIZER_FILES,
    check_finite,
    files_in,
    matching,
    open_repository,
    upload,
)
from tricore_hf.run_files import RECORD_NAME, check_not_stopped, notify
from tricore_hf.scores_tricore import CARD_NAME, card_bytes, card_for, has_scores, naming, read_card, scored_digest
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, read_record
from tricore_hf.train.scoring import predict
from tricore_hf.train.sources import load_source

# What a tokenizer that was saved over a run's may have added to its files.
_TOKENIZER_EXTRAS = ("added_tokens.json", "special_tokens_map.json", "*chat_template*.jinja", "*chat_templates/*.jinja")
_CODE_NAME = "modeling_tricore.py"
_BLANK_CARD = "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n"


def check_can_push(repo_id: str) -> None:
    """What can be known without the network, before any time is spent."""
    validate_repo_id(repo_id)
    if get_token() is None:
        raise PermissionError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")


def push(
    folder: str | Path, repo_id: str, public: bool = False, baseline: str | Path | Sequence[str | Path] | None = None
) -> str:
    """Check a model or an export of the tracks, publish it in one commit, and say where. The folder is only read."""
    check_can_push(repo_id)
    if not Path(found := locate(folder)).is_dir():
        raise FileNotFoundError(f"No such folder: {found}. Only a folder on this machine can be pushed.")
    folder = Path(found).absolute()
    named = [baseline] if isinstance(baseline, str | Path) else baseline or []
    baselines = [Path(locate(x)).absolute() for x in named]
    retry = ["tricore", "push", str(folder), repo_id, *["--public"] * public, *(f"--baseline={x}" for x in baselines)]
    if names := _exported_tracks(folder):
        if baselines:
            raise ValueError(f"--baseline goes with a run, and {folder} is a dataset.")
        repo_type, card = "dataset", read_card(folder / CARD_NAME)
    else:
        repo_type, (names, card) = "model", _checked_model(folder, baselines)
    try:
        url, private = open_repository(repo_id, public, repo_type=repo_type)
        if private or public:
            files: dict[str, Path | bytes] = {name: folder / name for name in names}
            files[CARD_NAME] = card_bytes(naming(url.repo_id, card))
            upload(url.repo_id, files, repo_type=repo_type, commit_message=f"Upload {repo_type}")
            return f"Pushed to {url}, which is {'private' if private else 'public'}."
    except Exception as error:  # the two supported versions of huggingface_hub raise different HTTP clients' errors
        raise ConnectionError(
            f"The push failed: {error}\nNothing in {folder} was lost. To try again:\n{shlex.join(retry)}"
        ) from error
    raise PermissionError(
        f"{url} already exists and is public, so nothing was uploaded. Name another repository or, to publish there:\n"
        f"{shlex.join([*retry, '--public'])}"
    )


def _exported_tracks(folder: Path) -> list[str]:
    if (folder / RECORD_NAME).exists() or (folder / CONFIG_NAME).exists():
        return []
    from pyarrow import ArrowInvalid, parquet

    from tricore_hf.data.export import exported_files

    for name in (names := exported_files(folder)):
        try:
            parquet.read_metadata(folder / name)
        except ArrowInvalid as error:
            raise ValueError(f"{folder / name} is truncated or damaged. Export it again: {error}") from error
    return names


def _checked_model(folder: Path, baselines: Sequence[Path]) -> tuple[list[str], str]:
    """The only files that may leave the folder, once they have loaded, and a card that is true of the weights."""
    check_not_stopped(folder)
    is_run = (folder / RECORD_NAME).exists() or bool(baselines) or not (folder / CONFIG_NAME).exists()
    record = read_record(folder) if is_run else None
    model, _ = load_model(str(folder), "cpu")
    names = _model_files(folder, record)
    check_finite({name: folder / name for name in names})
    if record is not None and (baselines or not (folder / CARD_NAME).exists()):
        card = str(model_card(record, [read_record(x) for x in baselines]))
    else:
        card = read_card(folder / CARD_NAME) if (folder / CARD_NAME).exists() else _BLANK_CARD
    digest, scored = folder_digest(folder), record and record.get("weights_digest")
    if record and not scored and has_scores(card) and not scored_digest(card) and _scores_as_recorded(model, record):
        scored = digest
    if (checked := card_for(digest, card, assumed=scored or None)) != card:
        notify(f"The card goes without its scores, which are not known to be those of the weights in {folder}.")
    return names, checked


def _model_files(folder: Path, record: Record | None) -> list[str]:
    """A run's record lists its files. Its weights and code are looked up, since another model may have been saved."""
    if record is None:
        names = set(files_in(folder, *CONFIG_FILES, *TOKENIZER_FILES))
    else:
        names = {*matching(record["files"], *TOKENIZER_FILES), *files_in(folder, *_TOKENIZER_EXTRAS)}
        names = {*matching(names, *TOKENIZER_FILES), *files_in(folder, CONFIG_NAME, "generation_config.json")}
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        names.add(SAFE_WEIGHTS_NAME)
    else:
        shards = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values()
        names |= {SAFE_WEIGHTS_INDEX_NAME, *matching(shards, *MODEL_FILES)}
    if json.loads((folder / CONFIG_NAME).read_bytes()).get("model_type") == "tricore":
        names |= {_CODE_NAME, *(Path(x).name for x in get_relative_import_files(folder / _CODE_NAME))}
    for name in names:
        _check_whole(folder / name)
    return sorted(names)


def _check_whole(path: Path) -> None:
    """Loading skips a damaged generation config in silence, and runs the installed code and not the folder's."""
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        if path.suffix == ".py":
            compile(path.read_bytes(), path.name, "exec")
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}. Save the model again.") from error


def _scores_as_recorded(model: PreTrainedModel, record: Record) -> bool:
    """A run of version 0.1 has no digest, so the only way to tie its scores to its weights is to score them again."""
    notify("This run has no digest of its weights, so they are scored again to check its card.")
    recipe = Recipe.from_dict(record["recipe"])
    try:
        source = load_source(recipe.changed(tokenizer=recipe.tokenizer and model.name_or_path))
        if source.fingerprint != record.get("data_fingerprint", ""):
            raise ValueError("the data has changed.")
        metrics = source.evaluate(partial(predict, model, None), final=True)
    except (OSError, ValueError, IndexError) as error:
        notify(f"They could not be scored: {error}")
        return False
    # The run may have scored in 16 bits, or on another device.
    name = "loss" if "loss" in metrics else "accuracy"
    return math.isclose(metrics[name], record["metrics"][name], rel_tol=2e-3, abs_tol=2e-3)
