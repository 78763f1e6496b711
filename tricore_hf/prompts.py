"""Turns a prompt into ids that a model can read."""

import torch
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase


def reads_programs(tokenizer: PreTrainedTokenizerBase) -> bool:
    return isinstance(tokenizer.backend_tokenizer.model, WordLevel)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tensor:
    """The prompt's ids [1, T]."""
    if reads_programs(tokenizer):
        vocabulary = tokenizer.get_vocab()
        for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(prompt):
            if word not in vocabulary:
                known = " ".join(x for x in sorted(vocabulary, key=vocabulary.__getitem__) if not x.startswith("<"))
                raise ValueError(f"This model does not know the word {word!r}. It knows: {known}")
    ids = tokenizer(prompt, split_special_tokens=True).input_ids
    if not ids:
        raise ValueError("The prompt is empty. The model needs at least one token to continue from.")
    return torch.tensor([ids])


def check_length(model: PreTrainedModel, length: int) -> None:
    """TriCore reads any length, but a baseline with position embeddings does not."""
    limit = getattr(model.config, "n_positions", length)
    if length > limit:
        raise ValueError(f"This {model.config.model_type} model reads at most {limit} tokens, and {length} are needed.")
