"""The native replay of a decoding step gives the model's own results, or leaves the step to plain calls."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.model.helpers import (
    FLAGS,
    NEEDS_NO_IDS,
    TEXT_BLOCK,
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    make_model,
    random_ids,
)
from tests.model.test_decoding import feed_singly, no_plain_calls
from tricore_hf import TriCoreCache, TriCoreStream, decoding_tricore
from tricore_hf.kernels.replay import Replay, UnsupportedError, running

VARIANTS = {
    "roles": {},
    "no roles": NEEDS_NO_IDS | {"max_loops": 2},
    "text": TEXT_BLOCK | {"max_loops": 0, "tie_word_embeddings": True, "write_threshold": 0.6},
    "whole vectors": TEXT_BLOCK | {"hidden_size": 32, "head_dim": 16},
    "ragged vectors": {"hidden_size": 38, "head_dim": 19, "fixed_decay_layers": [0]},
    **{f"without {name}": {name: False} for name in FLAGS},
}


def small_model(**settings):
    return make_model(dtype=torch.float32, **{"num_hidden_layers": 1} | settings)


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_it_equals_the_model_in_fp64(settings, batch, monkeypatch):
    model, ids = small_model(**settings), random_ids(batch, 20)
    stream = TriCoreStream(model)
    first = feed_singly(stream, ids[:, :1])
    with no_plain_calls():
        logits = torch.cat([first, feed_singly(stream, ids[:, 1:])], 1)
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    exact = copy.deepcopy(model).double()
    assert_close(logits, exact(ids).logits.float())
    expected = cache_after(exact, ids).states
    assert_close(decoding_tricore.flatten(stream.cache.states), [x.float() for x in decoding_tricore.flatten(expected)])


def test_bf16_weights_give_what_the_same_values_give_in_fp32(monkeypatch):
    model, ids = small_model(**VARIANTS["whole vectors"]).bfloat16(), random_ids(5, 12)
    stream = TriCoreStream(model)
    logits = feed_singly(stream, ids)
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    widened = copy.deepcopy(model).float()
    torch.testing.assert_close(logits, widened(ids).logits.bfloat16())
    assert_close(stream.cache.states, cache_after(widened, ids).states)


def test_masked_rows_wait():
    model, ids = small_model(), random_ids(3, 12)
    mask, stream = torch.rand(3, 12) < 0.6, TriCoreStream(model)
    mask[:, 0] = True
    pairs = list(zip(ids.where(mask, -1).split(1, 1), mask.split(1, 1), strict=True))
    first = stream.feed(*pairs[0])
    with no_plain_calls():
        logits = torch.stack([first, *(stream.feed(*x) for x in pairs[1:])], 1)
    expected = cache_after(model, ids, attention_mask=mask)
    assert_close(logits, model(ids, mask).logits)
    assert_close(stream.cache.states, expected.states)
    assert_equal([stream.cache.checksum, stream.cache.token_counts], [expected.checksum, expected.token_counts])


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"eos_token_id": 5, "pad_token_id": 2}], ids=str)
def test_generate_replays_all_but_the_prompt(settings, monkeypatch):
    model, prompt, lengths = small_model(), random_ids(3, 4, lowest=3), []
    settings = settings | {"max_new_tokens": 20, "do_sample": True, "return_dict_in_generate": True}
    block = type(model.model.layers[0])
    forward, outputs = block.forward, []
    monkeypatch.setattr(block, "forward", lambda self, x, *rest: lengths.append(x.shape[1]) or forward(self, x, *rest))
    for is_plain in (True, False, False):
        torch.manual_seed(0)
        lengths.clear()
        outputs.append(model.generate(prompt, **settings, output_logits=True, disable_compile=is_plain))
        assert len(lengths) > 5 or not is_plain
    assert lengths == [4]
    assert_equal(outputs[2].sequences, outputs[0].sequences)
    assert_close(outputs[2].logits, outputs[0].logits)


def test_generate_still_gives_hidden_states_and_calls_hooks():
    model, prompt, calls = small_model(), random_ids(1, 3), []
    output = model.generate(prompt, max_new_tokens=3, output_hidden_states=True, return_dict_in_generate=True)
    assert [len(x) for x in output.hidden_states] == [2, 2, 2]
    with model.register_forward_hook(lambda *_: calls.append("root")):
        model.generate(prompt, max_new_tokens=3)
    with nn.modules.module.register_module_forward_hook(
        lambda x, *_: calls.append("head") if x is model.lm_head else None
    ):
        model.generate(prompt, max_new_tokens=3)
    assert calls == ["root"] * 3 + ["head"] * 3


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_forward_of_the_users_own_is_applied_once(where):
    model, prompt = small_model(), random_ids(1, 3)
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected, stream, plain = model.generate(prompt, **settings).logits, TriCoreStream(model), type(model).forward
    stream.feed(prompt[:, :1])

    def doubled(self, input_ids, **kwargs):
        output = plain(self, input_ids, **kwargs)
        output.logits = 2 * output.logits
        return output

    if where == "class":
        model.__class__ = type("Doubled", (type(model),), {"forward": doubled})
    else:
        model.forward = functools.wraps(plain)(functools.partial(doubled, model))
    assert_close(model.generate(prompt, **settings).logits, tuple(2 * x for x in expected))
    assert_close(feed_singly(stream, prompt[:, 1:])[:, -1], 2 * expected[0])


def test_a_trained_model_stays_within_a_thousandth_over_ten_thousand_steps():
    model, text = small_model(**NEEDS_NO_IDS, fast_decay_init=8.0), random_ids(1, 7).repeat(1, 1429)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := model(text[:, :70], labels=text[:, :70]).loss).backward()
        optimizer.step()
    assert loss < 0.5
    text = text.where(torch.rand(text.shape) < 0.9, random_ids(*text.shape))
    with torch.no_grad():
        torch.testing.assert_close(feed_singly(TriCoreStream(model), text), model(text).logits, rtol=0, atol=1e-3)


def test_threads_change_nothing_and_may_share_a_model(monkeypatch):
    model, ids = small_model(**VARIANTS["whole vectors"]), random_ids(5, 30)
    alone, threads = feed_singly(TriCoreStream(copy.deepcopy(model)), ids), torch.get_num_threads()
    monkeypatch.setattr(running, "_SMALLEST_SHARED_PROGRAM", 0)
    monkeypatch.setattr(running, "_SMALLEST_SHARED_WORK", 2**10)
    torch.set_num_threads(2)
    try:
        assert_equal(feed_singly(TriCoreStream(model), ids[:, :3]), alone[:, :3])
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(3) as pool:
        assert_equal(list(pool.map(lambda _: feed_singly(TriCoreStream(model), ids), range(3))), [alone] * 3)


def test_states_are_checked_and_converted_before_native_code_reads_them():
    model, ids = small_model(), random_ids(2, 5)
    cache = cache_after(model, ids[:, :4])
    strided = TriCoreCache([[x.double().mT.contiguous().mT for x in layer] for layer in cache.states])
    assert_close(TriCoreStream(model, strided).feed(ids[:, 4:]), model(ids).logits[:, 4])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        TriCoreStream(model, cache).feed(torch.full((2, 1), VOCAB))
    with pytest.raises(ValueError, match="other weights"):
        TriCoreStream(small_model(), cache).feed(ids[:, 4:])
    cache.states[0] = cache.states[0]._replace(F=torch.zeros(2, 1))
    with pytest.raises(ValueError, match="shapes"):
        TriCoreStream(model, cache).feed(ids[:, 4:])


def test_a_recording_keeps_no_model_alive_and_is_not_copied():
    model, prompt = small_model(), random_ids(1, 3)
    with torch.inference_mode():
        expected = model.generate(prompt, max_new_tokens=4)
    twin, references = copy.deepcopy(model), [weakref.ref(model), weakref.ref(model.lm_head.weight)]
    del model
    gc.collect()
    assert [x() for x in references] == [None, None]
    assert_equal(twin.generate(prompt, max_new_tokens=4), expected.clone())


REFUSED = {
    "has no lowering": torch.sin,
    "reads or changes": lambda x: x * (x.sum().item() < 1e9),
    "other results": lambda x: torch.tensor(x.tolist()) + x,
    "is random": lambda x: x + 0 * torch.rand(x.shape),
    "neither an input nor a weight": torch.ones(10).mul,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_replayed_is_called_plainly(reason, monkeypatch):
    model, ids, warnings = small_model(), random_ids(1, 4), []
    monkeypatch.setattr(decoding_tricore.logger, "warning", warnings.append)
    model.model.norm = type("Norm", (torch.nn.Module,), {"forward": lambda _, x: REFUSED[reason](x)})()
    assert_close(feed_singly(TriCoreStream(model), ids), model(ids).logits)
    assert len(warnings) == 1
    assert reason in warnings[0]


@pytest.mark.parametrize("function", [torch.sigmoid, functional.silu, functional.gelu, functional.logsigmoid])
def test_the_formulas_hold_far_from_zero(function):
    x = torch.cat([torch.linspace(-40, 40, 1001), torch.tensor([-1e4, 1e4, torch.nan])])
    (result,) = Replay(lambda x: [function(x)], [x], [])(x)
    atol = 1e-6 if function is functional.gelu else 1e-30
    torch.testing.assert_close(result, function(x.double()).float(), rtol=1e-6, atol=atol, equal_nan=True)


def test_a_write_in_place_is_refused():
    with pytest.raises(UnsupportedError, match="changes"):
        Replay(lambda x: [torch.zeros(3).add_(x)], [torch.ones(3)], [])
