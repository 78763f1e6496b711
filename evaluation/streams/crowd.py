"""Many streams in one batch: whether each gives what it gives alone, and what they cost beside GPT-2."""

import random

import torch

from evaluation.records import Row
from evaluation.streams.scoring import CPU
from evaluation.study.decode_profile import VOCAB_SIZE, PreallocatedCache, profile_gpt2, profile_tricore
from evaluation.timing import Call, time_together
from tricore_hf import TriCoreCache, TriCoreStream

TURN = 16  # tokens between changes of the batch


def agreement(streams: int, longest: int) -> list[Row]:
    """In each round, a random choice of the unfinished streams is joined, reads random amounts, and is split."""
    torch.manual_seed(0)
    model, chance, rounds = profile_tricore(CPU), random.Random(0), 0
    texts = [torch.randint(VOCAB_SIZE, (chance.randint(2, longest),)) for _ in range(streams)]
    caches, scores = [TriCoreCache() for _ in texts], [torch.zeros(0)] * streams
    while unfinished := [i for i, text in enumerate(texts) if len(scores[i]) < len(text)]:
        rows, rounds = chance.sample(unfinished, chance.randint(1, len(unfinished))), rounds + 1
        parts = [texts[i][len(scores[i]) :][: chance.randint(1, 4 * TURN)] for i in rows]
        ids = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=-1)
        stream = TriCoreStream(model, TriCoreCache.join(caches[i] for i in rows))
        for i, part, row, cache in zip(rows, parts, stream.score(ids, ids >= 0), stream.cache.split(), strict=True):
            scores[i], caches[i] = torch.cat([scores[i], row[: len(part)]]), cache
    differences = [(TriCoreStream(model).score(x[None])[0] - y)[1:] for x, y in zip(texts, scores, strict=True)]
    largest = torch.cat(differences).abs().max().item()
    return [{"streams": streams, "longest": longest, "rounds": rounds, "tokens": sum(map(len, texts)), "gap": largest}]


@torch.no_grad()
def throughput(streams: int, context: int, budget: float) -> list[Row]:
    """Greedy decoding of one token for every stream."""
    torch.manual_seed(0)
    model, gpt2 = profile_tricore(CPU), profile_gpt2(context + 1, CPU)
    steady = TriCoreStream(model, compile=False)
    steady.feed(torch.randint(VOCAB_SIZE, (streams, context)))
    changing, chance = TriCoreStream(model, steady.cache.detach(), compile=False), random.Random(0)
    keys_and_values, token = (
        PreallocatedCache(gpt2.config, streams, context, 1, CPU),
        torch.zeros(streams, 1).long(),
    )

    def regroup_and_decode() -> None:
        changing.cache = TriCoreCache.join(chance.sample(changing.cache.split(), streams))
        list(changing.generate(TURN, temperature=0))

    calls: dict[str, Call] = {
        "steady": lambda: list(steady.generate(TURN, temperature=0)),
        "changing": regroup_and_decode,
        "gpt2": lambda: gpt2(token, **keys_and_values.rewound()).logits.argmax(-1),
    }
    sizes = dict.fromkeys(calls, steady.cache.nbytes) | {"gpt2": keys_and_values.buffer[..., :context, :].nbytes}
    return [
        {"case": name, "streams": streams, "context": context, "bytes": sizes[name], "seconds": seconds}
        | {"tokens": streams if name == "gpt2" else streams * TURN}
        for name, seconds in time_together(calls, CPU, budget, warm_up=1).items()
    ]
