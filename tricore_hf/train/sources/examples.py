"""Training and scoring on examples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.vocabulary import learn_from_snippets
from tricore_hf.data.examples.background import Background, Buried, Mixer, find_endings, find_lookalikes
from tricore_hf.data.examples.encoding import Encoder, prepare_tokenizer
from tricore_hf.data.examples.rows import Example
from tricore_hf.data.examples.splits import Split, split_examples
from tricore_hf.data.examples.store import EncodedExamples
from tricore_hf.data.tasks.task import stream_seed
from tricore_hf.data.tokenizers import text_tokenizer, tokenizer_kind, vocabulary_size
from tricore_hf.loss_tricore import IGNORED_LABEL, penalty_weights
from tricore_hf.train.recipe import LONGEST_PIECE, Recipe
from tricore_hf.train.sources.base import Batch, Metrics, Predict, Source, on_device, shuffled_item
from tricore_hf.train.sources.exact_match import score_examples
from tricore_hf.train.sources.packing import pack, packed_batch, padded_batch

_WIDTH_MULTIPLE = 64  # the kernels' chunk
_FITTING = 0.9  # the share of the examples that rows are widened for
_SAMPLE = 2**22  # characters, of the examples and of the background, that a tokenizer and lookalikes are found in
_HELD_OUT_BACKGROUND = 0.1
_LEAST_BACKGROUND = 2**13  # bytes
_AIM = 0.93  # of an example's room for background, since the tokens in a text can only be estimated
# The most examples and tokens that are scored in a validation, and with background at the end.
_QUICK, _FINAL = (256, 2**17), (500, 2**20)


class _Plan(NamedTuple):
    """The rows of one stage. Examples are numbered by their place in the training split."""

    rows: list[np.ndarray]
    lengths: np.ndarray  # the most tokens that each example may take, with its background


class _Mixed(NamedTuple):
    example: Example
    encoded: np.ndarray
    buried: Buried


def _rounded_up(length: float) -> int:
    return int(-(-length // _WIDTH_MULTIPLE)) * _WIDTH_MULTIPLE


class ExampleSource(Source):
    """Whole examples, packed into rows. Each epoch visits every row once."""

    def __init__(self, recipe: Recipe, tokenizer: PreTrainedTokenizerFast | None = None) -> None:
        """A finished run gives its own `tokenizer`."""
        self.recipe, self.stages = recipe, recipe.background_stages
        self.row_length = self.longest_row = recipe.context
        self.tokenizer = tokenizer or (None if recipe.train_tokenizer else text_tokenizer(recipe.tokenizer))
        self._plans: dict[int, _Plan] = {}

    @property
    def vocab_size(self) -> int:
        """Until a tokenizer is learned, this is the size that was asked for."""
        return vocabulary_size(self.tokenizer) if self.tokenizer else int(self.recipe.train_tokenizer or 0)

    def describe(self) -> str:
        lines = [self.splits.describe()]
        if self.background:
            lines.append(self.background.account.describe())
        if self.recipe.train_tokenizer:
            lines.append(f"Learned a tokenizer of {self.vocab_size:,} ids from the training part.")
        how = "pieces" if self._packs else "rows of their own"
        if long := int((self._lengths > self.row_length).sum()):
            lines.append(f"{long:,} are longer than a row of {self.row_length:,} tokens, and are read whole, in {how}.")
        return "\n".join(lines)

    @property
    def _packs(self) -> bool:
        return self.recipe.model.architecture == "tricore"

    def load(self) -> None:
        recipe = self.recipe
        self.splits = splits = split_examples(recipe, recipe)
        training, held_out = splits.training, splits.held_out
        self.background = self._read_background()
        cut = int(len(self.background or ()) * (1 - _HELD_OUT_BACKGROUND))
        prose = self.background[:cut].sample(_SAMPLE) if self.background else []
        if self.tokenizer is None:
            self.tokenizer = learn_from_snippets([*self._sample(), *prose], int(recipe.train_tokenizer or 0))
        prepare_tokenizer(self.tokenizer, training.examples.is_chat, training.examples.lead)
        self.encoder = Encoder(self.tokenizer)
        self._encoded = EncodedExamples(training.examples, self.encoder)
        other = EncodedExamples(held_out.examples, self.encoder) if splits.is_separate else self._encoded
        self._lengths = self._encoded.lengths[training.places] - 1
        self._held_out_lengths = other.lengths[held_out.places] - 1
        if self.background:
            self._prepare_mixers(self.background[:cut], self.background[cut:], prose)

        usual = min(_rounded_up(np.quantile(self._lengths, _FITTING)), LONGEST_PIECE)
        self.row_length = recipe.context if self._lengths.max() <= recipe.context else max(recipe.context, usual)
        longest = int(max(self._lengths.max(), self._held_out_lengths.max())) + max(self.stages)
        self.longest_row = max(self.row_length, longest + 1)
        self.has_one_shape = self._packs and int(self._lengths.max()) + max(self.stages) <= self.row_length
        # What `max_epochs` divides by the tokens of a row.
        self.training_tokens = len(self._plan(self.stages[0]).rows) * recipe.context
        self.generation_defaults = {
            "do_sample": False,
            "temperature": None,
            "max_new_tokens": 2 * int(self._encoded.targets.max()) + 8,
            "eos_token_id": self.tokenizer.eos_token_id,
        }
        self.account = self._account()
        digests = [training.digest, held_out.digest, self._encoded.entry.digest]
        self.fingerprint = repr([*digests, self.background and self.background.fingerprint])

    def _read_background(self) -> Background | None:
        if self.recipe.background is None:
            return None
        background = Background.read(Corpus(self.recipe.background))
        if len(background) < _LEAST_BACKGROUND:
            found = f"The background {self.recipe.background} has only {len(background):,} bytes"
            raise ValueError(f"{found}, which a model would learn by heart. Use at least {_LEAST_BACKGROUND:,}.")
        return background

    def _sample(self) -> Iterator[str]:
        """Turns of training examples, whatever their order in the file."""
        training, size = self.splits.training, 0
        for example in Split(training.examples, training.places[np.argsort(training.prompts, kind="stable")]):
            for turn in example.turns:
                half = _SAMPLE // 128  # of a long turn, only its two ends
                for text in (turn.text,) if len(turn.text) <= 2 * half else (turn.text[:half], turn.text[-half:]):
                    size += len(text)
                    yield text
            if size >= _SAMPLE:
                return

    def _prepare_mixers(self, training: Background, held_out: Background, prose: list[str]) -> None:
        share, texts = self.recipe.background_lookalikes, list(self._sample())
        endings = find_endings(texts) if (spliced := self.recipe.background_splices) else ()
        self._mixer, self._held_out_mixer = (
            Mixer(x, find_lookalikes(x, texts) if share else (), share, endings, spliced) for x in (training, held_out)
        )
        some = [x[:4096] for x in prose]
        self._bytes_per_token = len("".join(some).encode()) / sum(len(x) for x in self.encoder.prompt(some))

    def _account(self) -> dict[str, Any]:
        splits = self.splits
        return {
            "text": asdict(splits.training.examples.account),
            "validation_text": asdict(splits.held_out.examples.account) if splits.is_separate else None,
            "background": self.background and asdict(self.background.account),
            "is_chat": splits.training.examples.is_chat,
            "training_examples": len(splits.training),
            "held_out_examples": len(splits.held_out),
            "repeated_examples": splits.repeated,
            "training_tokens": int(self._lengths.sum()),
            "held_out_tokens": int(self._held_out_lengths.sum()),
            "training_digest": splits.training.digest,
            "held_out_digest": splits.held_out.digest,
            "longest_row": self.longest_row,
            "tokenizer": {"kind": tokenizer_kind(self.tokenizer, self.recipe.train_tokenizer), "ids": self.vocab_size},
        }

    def _plan(self, background: int) -> _Plan:
        if background not in self._plans:
            random = np.random.default_rng(stream_seed(self.recipe.seed, "packing", background))
            lengths = self._lengths + random.integers(background + 1, size=len(self._lengths))
            self._plans = {background: _Plan(pack(lengths, self.row_length, random), lengths)}
        return self._plans[background]

    def _rows_at(self, step: int, total_steps: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The step's rows over all processes, and the stage's lengths."""
        stages, size = self.stages, self.recipe.batch_size
        rows, lengths = self._plan(stages[min(step * len(stages) // total_steps, len(stages) - 1)])
        return [rows[shuffled_item(self.recipe.seed, step * size + i, len(rows))] for i in range(size)], lengths

    def _buried(
        self, mixer: Mixer, examples: Sequence[Example], own: Iterable[int], most: Sequence[int], seeds: Sequence[int]
    ) -> list[_Mixed]:
        """Each example with as much background as keeps it within its `most` tokens."""
        sizes = [_AIM * self._bytes_per_token * (limit - length) for length, limit in zip(own, most, strict=True)]
        done: dict[int, _Mixed] = {}
        while left := [i for i in range(len(examples)) if i not in done]:
            mixed = [mixer.mix(examples[i], int(sizes[i]), np.random.default_rng(seeds[i])) for i in left]
            every = self.encoder.encode([example for example, _ in mixed])
            for i, (example, buried), encoded in zip(left, mixed, every, strict=True):
                if len(encoded) - 1 <= most[i]:
                    done[i] = _Mixed(example, encoded, buried)
                sizes[i] *= 0.9 * most[i] / len(encoded)
        return [done[i] for i in range(len(examples))]

    def _tokens(self, numbers: np.ndarray, lengths: np.ndarray, step: int) -> tuple[list[np.ndarray], list[_Mixed]]:
        """The examples' tokens and, if they have background, how they were mixed."""
        places, own, most = self.splits.training.places[numbers], self._lengths[numbers], lengths[numbers]
        if np.array_equal(own, most):
            return [self._encoded[x] for x in places], []
        seeds = [stream_seed(self.recipe.seed, f"background {step}", int(x)) for x in numbers]
        examples = list(self.splits.training.examples.each(places))
        mixed = self._buried(self._mixer, examples, own, most.tolist(), seeds)
        return [x.encoded for x in mixed], mixed

    def _packed(self, rows: list[np.ndarray], lengths: np.ndarray, step: int, own: slice) -> Batch:
        longest = max(int(lengths[x].sum()) for x in rows)
        tokens, mixed = self._tokens(np.concatenate(rows[own]), lengths, step)
        width = self.row_length if longest <= self.row_length else _rounded_up(longest)
        bounds = list(pairwise(np.cumsum([0, *map(len, rows[own])]).tolist()))
        batch = packed_batch([tokens[a:b] for a, b in bounds], width)
        if (factor := self.recipe.background_penalty) != 1:
            weights = penalty_weights(batch["targets"] != IGNORED_LABEL, None, batch["position_ids"])
            for row, (a, b) in zip(weights, bounds, strict=True) if mixed else ():
                flags = np.concatenate([self.encoder.within(x.example, *x.buried)[:-1] for x in mixed[a:b]])
                row[np.flatnonzero(flags)] *= factor
            batch["write_weights"] = weights
        return batch

    def _unpacked(self, rows: list[np.ndarray], lengths: np.ndarray, step: int, own: slice) -> Iterator[Batch]:
        """The same examples in rows of their own, in parts of like lengths. Every process has as many parts."""
        numbers, parts = np.concatenate(rows[own]), self.recipe.gradient_accumulation_steps
        tokens, sizes = self._tokens(numbers, lengths, step)[0], np.log2(lengths[numbers]).astype(int)
        for size in np.unique(np.log2(lengths[np.concatenate(rows)]).astype(int)):
            for chosen in np.array_split(np.flatnonzero(sizes == size), parts):
                yield padded_batch([tokens[x] for x in chosen])

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        return on_device(self._packed(*self._rows_at(step, self.recipe.steps), step, rows), device)

    def batch_in_run(self, step: int, total_steps: int, rows: slice, device: torch.device) -> Batch | list[Batch]:
        every, lengths = self._rows_at(step, total_steps)
        targets = self._encoded.targets[self.splits.training.places[np.concatenate(every)]].sum()
        count = {"count": torch.tensor(targets * len(every[rows]) / len(every), dtype=torch.float32)}
        if self._packs:
            return on_device(self._packed(every, lengths, step, rows) | count, device)
        return [on_device(x | count, device) for x in self._unpacked(every, lengths, step, rows)]

    def tokens_in(self, step: int, total_steps: int) -> int:
        rows, lengths = self._rows_at(step, total_steps)
        return int(lengths[np.concatenate(rows)].sum())

    def _first_held_out(self, limits: tuple[int, int], background: int = 0) -> list[Example]:
        within = np.searchsorted(np.cumsum(self._held_out_lengths + background), limits[1])
        return list(islice(self.splits.held_out, max(1, min(limits[0], int(within)))))

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        scores = score_examples(predict, self.encoder, self.splits.held_out if final else self._first_held_out(_QUICK))
        return scores | self.score_in_background(predict, final)

    def score_in_background(self, predict: Predict, final: bool) -> Metrics:
        """Held-out examples in as much held-out background as any stage has."""
        if not self.background:
            return {}
        examples = self._first_held_out(_FINAL if final else _QUICK, most := max(self.stages))
        own = self._held_out_lengths[: len(examples)]
        buried = self._buried(self._held_out_mixer, examples, own, (own + most).tolist(), range(len(examples)))
        scores = score_examples(predict, self.encoder, (x.example for x in buried))
        return {f"buried_{name}": scores[name] for name in ("exact_match", "loss")}
