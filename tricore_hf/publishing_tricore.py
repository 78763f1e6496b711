"""Makes `model.push_to_hub` take along the tokenizer and the card of the folder that the model was loaded from."""

import filecmp
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, file_exists
from transformers import AutoTokenizer
from transformers.utils import PushToHubMixin

CARD_NAME = "README.md"
_TOKENIZER_NAME = "tokenizer_config.json"


def naming(repo_id: str, card: str) -> str:
    """The card, with examples that load from the repository."""
    return re.sub(r'^(source = "|tricore generate )[^"\s]+', lambda line: line[1] + repo_id, card, flags=re.MULTILINE)


def _same_weights(source: Path, staged: Path) -> bool:
    names = [file.name for file in staged.glob("*.safetensors")]
    return bool(names) and filecmp.cmpfiles(source, staged, names, shallow=False)[0] == names


class PublishesItsFolder(PushToHubMixin):
    # The one step between saving and uploading, so that everything goes into one commit or pull request.
    def _upload_modified_files(self, working_dir: str, repo_id: str, files_timestamps: Any, **settings: Any) -> Any:
        source, staged = Path(self.name_or_path), Path(working_dir)
        # There are timestamps when save_pretrained pushes from a folder of the user's, whose files must stay.
        if self.name_or_path and (source / _TOKENIZER_NAME).is_file() and not files_timestamps:
            # After more training the card's scores are false, and a tokenizer already pushed may be the right one.
            unchanged = _same_weights(source, staged)
            if unchanged or not file_exists(repo_id, _TOKENIZER_NAME, token=settings.get("token")):
                tokenizer = AutoTokenizer.from_pretrained(source, config=self.config, trust_remote_code=False)
                tokenizer.save_pretrained(staged)
            if unchanged and (source / CARD_NAME).is_file():
                card = ModelCard(naming(repo_id, (source / CARD_NAME).read_text(encoding="utf-8")))
                tags = ModelCard.load(staged / CARD_NAME).data.get("tags") or []
                card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), *tags]))
                card.save(staged / CARD_NAME)
        return super()._upload_modified_files(working_dir, repo_id, files_timestamps, **settings)
