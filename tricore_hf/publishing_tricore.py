"""Makes a model's `push_to_hub` and `save_pretrained` safe: private, whole, and with no scores of other weights."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError
from safetensors import safe_open
from transformers import AutoTokenizer
from transformers.utils import PushToHubMixin

from .digest_tricore import folder_digest
from .scores_tricore import CARD_NAME, card_bytes, card_for, has_scores, naming, read_card, scored_digest

# The names that Transformers reads. One that is left over from another model changes what is loaded.
CONFIG_FILES = ("config.json", "generation_config.json", "*_tricore.py")
MODEL_FILES = (*CONFIG_FILES, "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
OTHER_WEIGHTS = (
    "pytorch_model*.bin*",
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    "adapter_model.*",
    "adapter_config.json",
)
_TOKENIZER_NAME = "tokenizer_config.json"


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    """As `glob` would choose them: a star does not reach into subfolders."""
    return [x for x in names if any(fnmatchcase(x, p) and x.count("/") == p.count("/") for p in patterns)]


def files_in(folder: Path, *patterns: str) -> list[str]:
    return sorted({x.relative_to(folder).as_posix() for p in patterns for x in folder.glob(p) if x.is_file()})


def digest_if_any(folder: Path) -> str | None:
    try:
        return folder_digest(folder)
    except (OSError, ValueError):
        return None


def check_finite(files: Mapping[str, Path | bytes]) -> None:
    for name in matching(files, "*.safetensors"):
        with safe_open(str(files[name]), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if not file.get_tensor(key).float().isfinite().all():
                    raise ValueError(f"{key} in {name} is not finite: the weights are damaged, or training diverged.")


def open_repository(repo_id: str, public: bool, **settings: Any) -> tuple[Any, bool]:
    """Create a repository unless it exists. Returns its URL, and whether it is private."""
    api = HfApi(token=settings.pop("token", None))
    url = api.create_repo(repo_id, private=not public, exist_ok=True, **settings)
    return url, bool(api.repo_info(url.repo_id, repo_type=url.repo_type).private)


def upload(repo_id: str, files: Mapping[str, Path | bytes], token: Any = None, **settings: Any) -> Any:
    """Commit the files. A model or a tokenizer among them replaces every file of the one that was there."""
    api, replaced = HfApi(token=token), []
    if matching(files, "model.safetensors", "model.safetensors.index.json"):
        replaced += [*MODEL_FILES, *OTHER_WEIGHTS]
    if _TOKENIZER_NAME in files:
        replaced += TOKENIZER_FILES
    held = api.list_repo_files(repo_id, revision=settings.get("revision")) if replaced else []
    operations: list[Any] = [CommitOperationDelete(name) for name in matching(held, *replaced) if name not in files]
    operations += [CommitOperationAdd(name, content) for name, content in files.items()]
    return api.create_commit(repo_id, operations, **settings)


def _check_private(repo_id: str, private: bool | None, **settings: Any) -> None:
    if private is not False and not open_repository(repo_id, public=False, **settings)[1]:
        raise PermissionError(
            f"{repo_id} already exists and is public, so nothing was uploaded. Pass private=False to publish there."
        )


class PublishesItsFolder(PushToHubMixin):
    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **settings: Any) -> Any:
        """Transformers' method, but private unless `private=False`.

        A model that was loaded from a folder takes along its tokenizer and, if the weights are unchanged, its card.
        """
        _check_private(repo_id, private, token=settings.get("token"))
        return super().push_to_hub(repo_id, private=private is not False, **settings)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **settings: Any) -> None:
        """Transformers' method. A card in the folder loses the scores of other weights, and a push is private."""
        folder = Path(save_directory)
        saves = self.should_save_on_this_rank(args[0] if args else settings.get("is_main_process", True))
        if saves and (args[2] if len(args) > 2 else settings.get("push_to_hub")):
            repo_id, private = settings.setdefault("repo_id", folder.absolute().name), settings.get("private")
            _check_private(repo_id, private, token=settings.get("token"))
            settings["private"] = private is not False
        if not (saves and (path := folder / CARD_NAME).is_file()):
            return super().save_pretrained(save_directory, *args, **settings)
        card = read_card(path)
        before = digest_if_any(folder) if has_scores(card) and not scored_digest(card) else None
        try:
            return super().save_pretrained(save_directory, *args, **settings)
        finally:  # a push also puts the repository's card in the place of the folder's
            if has_scores(card):
                card = card_for(digest_if_any(folder), card, assumed=before)
            if card != read_card(path):
                path.write_bytes(card_bytes(card))

    # The one step between saving and uploading, so that everything goes into one commit or pull request.
    def _upload_modified_files(
        self, working_dir: str, repo_id: str, files_timestamps: Mapping[str, float], **settings: Any
    ) -> Any:
        saved, token, revision = Path(working_dir), settings.get("token"), settings.get("revision")
        written = [x for x in files_in(saved, "*") if (saved / x).stat().st_mtime > files_timestamps.get(x, -1)]
        files: dict[str, Path | bytes] = {x: saved / x for x in (*written, *files_in(saved, *CONFIG_FILES))}
        check_finite(files)
        if revision is not None and not revision.startswith("refs/pr"):
            with suppress(*[HfHubHTTPError] * bool(settings.get("create_pr"))):  # on the repository of someone else
                HfApi(token=token).create_branch(repo_id, branch=revision, exist_ok=True)
        source = Path(self.name_or_path) if self.name_or_path else saved
        digest, card = digest_if_any(saved), read_card(saved / CARD_NAME)  # the repository's card, or a blank one
        is_unchanged = source.resolve() != saved.resolve() and digest is not None and digest == digest_if_any(source)
        if is_unchanged and (source / CARD_NAME).is_file():
            tags = ModelCard(card, ignore_metadata_errors=True).data.get("tags") or []
            own = ModelCard(naming(repo_id, read_card(source / CARD_NAME)), ignore_metadata_errors=True)
            own.data["tags"] = list(dict.fromkeys([*(own.data.get("tags") or []), *tags]))
            card = str(own)
        files[CARD_NAME] = card_bytes(card_for(digest, card))
        if home := next((x for x in (saved, source) if (x / _TOKENIZER_NAME).is_file()), None):
            files |= self._tokenizer_files(home, None if is_unchanged else repo_id, token=token, revision=revision)
        settings["commit_message"] = settings.get("commit_message") or "Upload model"
        return upload(repo_id, files, **settings)

    def _tokenizer_files(self, folder: Path, repo_id: str | None, **access: Any) -> dict[str, bytes]:
        """The folder's tokenizer, unless the repository has the same one, perhaps with tokens added for this model."""
        tokenizer = AutoTokenizer.from_pretrained(folder, config=self.config, trust_remote_code=False)
        if repo_id is not None and HfApi().file_exists(repo_id, _TOKENIZER_NAME, **access):
            with suppress(ValueError):  # it needs code of its own, so it is another model's
                pushed = AutoTokenizer.from_pretrained(repo_id, config=self.config, trust_remote_code=False, **access)
                vocabulary = pushed.get_vocab()
                if vocabulary.items() >= tokenizer.get_vocab().items() and len(vocabulary) <= self.config.vocab_size:
                    return {}
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            return {name: Path(scratch, name).read_bytes() for name in files_in(Path(scratch), "**/*")}
