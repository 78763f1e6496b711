"""The memory and the speed of scoring a log."""

import json
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from evaluation.records import Row
from evaluation.timing import Call, time_together
from tricore_hf import TriCoreConfig, TriCoreForCausalLM, TriCoreStream
from tricore_hf.data.corpus.lines import read_lines
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.inputs_tricore import pieces
from tricore_hf.line_scores import LineScorer, MostUnexpected
from tricore_hf.train.models import build_config
from tricore_hf.train.presets import load_recipe

CPU = torch.device("cpu")


def _tiny() -> TriCoreForCausalLM:
    return TriCoreForCausalLM(TriCoreConfig(vocab_size=257, hidden_size=32, head_dim=8, max_loops=0)).eval()


def _text_model(vocab_size: int) -> TriCoreForCausalLM:
    return TriCoreForCausalLM(
        build_config(load_recipe("text_cpu", text="unread").model, 1, vocab_size=vocab_size)
    ).eval()


MODELS: dict[str, Callable[[], TriCoreForCausalLM]] = {
    "one layer of width 32, bytes": _tiny,
    "`text_cpu`, bytes": partial(_text_model, 257),
    "`text_cpu`, 8,192 ids": partial(_text_model, 8192),
}


def _write_log(path: Path, size: int) -> None:
    chance = random.Random(0)
    with path.open("wb") as file:
        while size > 0:
            line = b"2031-05-17 INFO request %016x of user %d took %d ms and sent %d bytes\n"
            size -= file.write(line % tuple(map(chance.getrandbits, (64, 16, 9, 20))))


def _score_file(scorer: LineScorer, path: Path) -> int:
    """Do what `tricore score --top 10 --output` does but for the writing. Returns the highest resident memory seen."""
    ranking, process, highest = MostUnexpected(10), psutil.Process(), 0
    for parts in read_lines(path):
        lines = scorer.score(parts)
        "\n".join(json.dumps(line.record()) for line in lines)
        ranking.add(lines)
        highest = max(highest, process.memory_info().rss)
    return highest


def memory(megabytes: float) -> list[Row]:
    """For a log of a tenth of this size, and then for one of this size."""
    torch.manual_seed(0)
    model, rows = _tiny(), []
    with tempfile.TemporaryDirectory() as folder:
        for size in (megabytes / 10, megabytes):
            _write_log(path := Path(folder, "log"), int(size * 10**6))
            scorer = LineScorer(TriCoreStream(model), byte_tokenizer())
            rows.append({"megabytes": size, "resident": _score_file(scorer, path), "lines": scorer.lines})
    return rows


@torch.no_grad()
def _all_logits(stream: TriCoreStream, ids: torch.Tensor) -> None:
    for span in pieces(1, ids.shape[1], CPU):
        stream.model(ids[:, span], past_key_values=stream.cache)


def speed(tokens: int, budget: float) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _write_log(path := Path(folder, "log"), tokens)
        ids = torch.tensor([list(path.read_bytes())])
        for name, build in MODELS.items():
            torch.manual_seed(0)
            stream = TriCoreStream(build())
            calls: dict[str, Call] = {"feed": partial(stream.feed, ids), "score": partial(stream.score, ids)}
            calls["logits"] = partial(_all_logits, stream, ids)
            if stream.model.config.vocab_size == len(tokenizer := byte_tokenizer()):
                calls["lines"] = partial(_score_file, LineScorer(stream, tokenizer), path)
            seconds = time_together(calls, CPU, budget, warm_up=1)
            rows.append({"model": name, "tokens": ids.shape[1], "seconds": seconds})
    return rows
