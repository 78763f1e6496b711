"""How much of a text a run has been trained on, itself or through the runs that it was fine-tuned from."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.overlap import LARGELY, NOTABLE, copied_share
from tricore_hf.data.corpus.splits import corpora, cut_off_end
from tricore_hf.data.corpus.tokens import Tokens, cached_tokens, read_corpus
from tricore_hf.loading import locate
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, read_record
from tricore_hf.train.sources.text import TextSource, source_code_splits


def fingerprints(record: Record) -> list[str]:
    """Those of the training, validation and test tokens."""
    return ast.literal_eval(record.get("data_fingerprint") or "[0, '', '', '']")[1:]


def _trained_on(record: Record, tokenizer: PreTrainedTokenizerFast, scored: Tokens) -> Tokens | None:
    """The run's training tokens, if they can be had without a download."""
    recipe = Recipe.from_dict(record["recipe"])
    if recipe.text is None:
        return source_code_splits(recipe)["train"] if recipe.track == "source_code" and not recipe.dataset else None
    fingerprint, held_out_fingerprint, _ = fingerprints(record)
    whole = replace(scored, span=range(scored.account.tokens))
    tokens = whole if whole.fingerprint == fingerprint else cached_tokens(fingerprint)
    if tokens is None and Path(recipe.text).is_absolute():
        with suppress(OSError, ValueError):
            tokens = read_corpus(corpora(recipe)[0], tokenizer, recipe.text_max_tokens)
    if tokens is None or tokens.fingerprint != fingerprint:
        return None
    return cut_off_end(tokens, recipe)[0] if fingerprint == held_out_fingerprint else tokens


def _ancestors(parent: Record | None) -> Iterator[Record | None]:
    """The records of a parent, its parent and so on. None stands for a model that is no run, or is gone."""
    names = set()  # a run may have replaced its own parent
    while parent is not None:
        record = None
        with suppress(OSError, ValueError):
            record = read_record(locate(parent["name"]))
        if record is None or parent["name"] in names or record.get("weights_digest") not in (None, parent["digest"]):
            yield None
            return
        yield record
        names.add(parent["name"])
        parent = record.get("parent")


def _shares(records: list[Record | None], tokenizer: PreTrainedTokenizerFast, scored: Tokens) -> list[float]:
    """One for each run whose training text is at hand."""
    texts = (_trained_on(x, tokenizer, scored) for x in records if x)
    return [copied_share(scored, x, tokenizer) for x in texts if x]


def overlap_note(record: Record, tokenizer: PreTrainedTokenizerFast, scored: Tokens) -> str:
    """What there is to say against taking a run's scores on this text for held-out scores."""
    records = [record, *_ancestors(record.get("parent"))]
    shares = _shares(records, tokenizer, scored)
    if (share := max(shares, default=0)) >= NOTABLE:
        return f"Warning: the run was trained on about {share:.0%} of this text, so these are not held-out scores."
    if len(shares) < len(records):
        whose = "parent's" if shares else "model's"
        return f"The {whose} training text is not at hand, so it is not known whether this text was held out."
    return ""


def check_held_out_of_parent(parent: Record, source: TextSource) -> str:
    """Refuse a held-out part that the parent was largely trained on. Returns a note on a smaller overlap."""
    share = max(_shares(list(_ancestors(parent)), source.tokenizer, source.splits["test"]), default=0)
    found = f"{parent['name']} was trained on about {share:.0%} of the held-out text"
    if share > LARGELY:
        raise ValueError(f"{found}, so its score would measure memorising. Name other text with --validation_text.")
    return f"{found}." if share >= NOTABLE else ""
