"""That the benchmark runs and reports rightly. How fast anything is belongs to the benchmark itself."""

from functools import partial

import pytest
import torch

from evaluation.benchmark import contenders
from evaluation.benchmark.cases import Case
from evaluation.benchmark.report import comparisons, write_report
from evaluation.benchmark.runner import measure
from evaluation.records import DOCS, RESULTS
from evaluation.study.decode_profile import PreallocatedCache, profile_gpt2
from evaluation.timing import default_device

NAMES = ["tricore", "reference", "gpt2", "mamba2"]
TINY = contenders.Shape(2, 5, width=64)


@pytest.mark.parametrize("build", [contenders.training_step, contenders.prefill])
def test_every_contender_gets_a_row(build):
    pytest.importorskip("tricore")
    rows = measure(Case("any", "tiny", partial(build, TINY, NAMES)), default_device(), budget=0)
    assert [row["contender"] for row in rows] == NAMES
    assert all(0 < row["p20"] <= row["median"] <= row["p80"] for row in rows)


def test_generate_is_timed_on_the_stated_number_of_tokens():
    for call in contenders.generate(2, 7, default_device()).values():
        assert call().shape == call().shape == (2, 8 + contenders.NEW_TOKENS)


def test_gpt2s_preallocated_cache_gives_its_own_tokens():
    cpu = torch.device("cpu")
    model, ids = profile_gpt2(20, cpu), torch.randint(256, (2, 6))
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    cache = PreallocatedCache(model.config, 2, 5, 5, cpu)
    with torch.no_grad():
        for buffer, layer in zip(cache.buffer, model(ids[:, :5]).past_key_values.layers, strict=True):
            buffer[..., :5, :] = torch.stack([layer.keys, layer.values])
    expected = model.generate(ids, **settings).logits
    for _ in range(2):
        torch.testing.assert_close(model.generate(ids, **settings, **cache.rewound()).logits, expected)


def test_a_ratio_uses_the_peers_faster_form():
    case = Case("any", "shape", dict)
    medians = {"tricore": 2, "gpt2": 8, "gpt2, compiled": 6}
    rows = [{"case": case.name, "contender": name, "median": x} for name, x in medians.items()]
    assert [(x.peer, x.ratio) for x in comparisons([case], rows)] == [("gpt2", 3)]


def test_the_committed_page_is_what_the_committed_rows_give(tmp_path):
    assert write_report(RESULTS, tmp_path).read_text() == (DOCS / "performance.md").read_text()
