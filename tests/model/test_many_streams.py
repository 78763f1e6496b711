"""Scoring, saving, joining and splitting streams, and where their rows stop."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from tests.model.helpers import NO_ROLES, VOCAB, assert_close, assert_equal, cache_after, make_model, random_ids
from tricore_hf import TriCoreCache, TriCoreStream, inputs_tricore
from tricore_hf.data.tokenizers import byte_tokenizer


@torch.no_grad()
def scores_in_one_pass(model, row):
    """Of every token but the first."""
    return model(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None])[:, 0]


def fed(model, ids, **options):
    stream = TriCoreStream(model, **options)
    stream.feed(ids)
    return stream


def generated(stream, *args, **settings):
    return torch.stack(list(stream.generate(*args, **settings)), 1)


@given(st.lists(st.integers(1, 150), min_size=1, max_size=3), st.sampled_from([None, 0.1, 0.7]))
def test_scores_equal_one_pass_however_the_rows_are_split_and_padded(lengths, kept):
    model, ids = make_model(num_hidden_layers=1), random_ids(40, sum(lengths))  # 40 rows are read 64 tokens at a time
    mask, stream = torch.rand(ids.shape) < (kept or 1), TriCoreStream(model)
    calls = zip(ids.masked_fill(~mask, -1).split(lengths, 1), mask.split(lengths, 1), strict=True)
    scores = torch.cat([stream.score(piece, own if kept else None) for piece, own in calls], 1)
    assert torch.equal(scores.isnan(), ~mask | (mask.cumsum(1) == 1))
    for row in (i for i in range(4) if mask[i].any()):
        assert_close(scores[row, mask[row]][1:], scores_in_one_pass(model, ids[row, mask[row]]))


def test_scoring_feeding_and_generating_take_turns():
    model, ids = make_model(), random_ids(1, 9)
    stream = fed(model, ids[:, :3])
    assert_close(stream.score(ids[:, 3:].int())[0], scores_in_one_pass(model, ids[0])[2:])
    assert_equal(generated(stream, 4, temperature=0), model.generate(ids, max_new_tokens=4)[:, 9:])


@pytest.mark.parametrize("method", ["score", "feed"])
def test_an_interrupted_call_reads_nothing(method, monkeypatch):
    monkeypatch.setitem(inputs_tricore._PIECE_TOKENS, "cpu", 64)
    stream, calls = fed(make_model(), random_ids(1, 3)), []

    def interrupt_the_second_piece(*_):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    before = stream.logits
    stream.model.model.register_forward_pre_hook(interrupt_the_second_piece)
    with pytest.raises(KeyboardInterrupt):
        getattr(stream, method)(random_ids(1, 100))
    assert stream.cache.seen_tokens == 3
    assert_close(stream.logits, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("last", ["feed", "score", "generate"])
def test_a_saved_stream_goes_on_exactly(last, dtype, tmp_path):
    model, ids = make_model(dtype=dtype), random_ids(2, 6)
    stream = fed(model, ids)
    getattr(stream, last)(ids) if last in ("feed", "score") else generated(stream, 4)
    stream.notes["offset"] = 12
    stream.save(tmp_path / "stream")
    loaded, results = TriCoreStream.load(model, tmp_path / "stream"), []
    for x in (stream, loaded):
        torch.manual_seed(1)
        results.append([x.logits, generated(x, 8), x.score(ids), x.cache.states, x.cache.checksum])
    assert_equal(*results)
    assert loaded.notes == {"offset": 12}
    with pytest.raises(ValueError, match="other weights"):
        TriCoreStream.load(make_model(dtype=dtype), tmp_path / "stream")


def test_a_state_without_its_last_output_scores_all_but_the_next_token():
    model, ids = make_model(), random_ids(1, 6)
    bare = TriCoreCache(cache_after(model, ids[:, :2]).states, 2)
    stream = TriCoreStream(model, TriCoreCache.join([bare, cache_after(model, ids[:, :2])]))
    with pytest.raises(ValueError, match="every row"):
        stream.generate(1)
    scores = stream.score(ids[:, 2:].expand(2, -1))
    assert scores[:, 0].isnan().tolist() == [True, False]
    assert_close(scores[:, 1:], scores_in_one_pass(model, ids[0])[2:].expand(2, -1))


def test_a_thousand_streams_that_come_and_go_each_give_what_they_give_alone():
    model, chance = make_model(num_hidden_layers=1), random.Random(0)
    texts = [random_ids(1, chance.randint(1, 30))[0] for _ in range(1000)]
    caches, scores = [TriCoreCache() for _ in texts], [torch.zeros(0, dtype=torch.float64)] * len(texts)
    while unfinished := [i for i, text in enumerate(texts) if len(scores[i]) < len(text)]:
        rows = chance.sample(unfinished, min(len(unfinished), chance.randint(1, 300)))
        parts = [texts[i][len(scores[i]) :][: chance.randint(0, 12)] for i in rows]
        ids = torch.stack([torch.cat([x, x.new_full([12 - len(x)], -1)]) for x in parts])
        stream = TriCoreStream(model, TriCoreCache.join(caches[i] for i in rows))
        for i, part, row, cache in zip(rows, parts, stream.score(ids, ids >= 0), stream.cache.split(), strict=True):
            scores[i], caches[i] = torch.cat([scores[i], row[: len(part)]]), cache
    for length in range(1, 31):  # rows of one length need no mask, no join and no split
        rows = [i for i, text in enumerate(texts) if len(text) == length]
        alone, joined = TriCoreStream(model), TriCoreCache.join(caches[i] for i in rows)
        expected = alone.score(torch.stack([texts[i] for i in rows]))
        assert_close(torch.stack([scores[i] for i in rows])[:, 1:], expected[:, 1:])
        assert_close((joined.states, joined.checksum), (alone.cache.states, alone.cache.checksum))
        assert {caches[i].get_seq_length() for i in rows} == {length}


def test_joined_and_split_caches_continue_generate_and_streams(tmp_path):
    model, short, long = make_model(), random_ids(1, 3), random_ids(2, 7)
    cache_after(model, short[:, :-1]).save(tmp_path / "state")
    joined = TriCoreCache.join([TriCoreCache.load(tmp_path / "state"), cache_after(model, long[:, :-1])])
    assert joined.token_counts.tolist() == [2, 6, 6]
    expected = torch.cat([model.generate(x, max_new_tokens=5)[:, -5:] for x in (short, long)])
    ids = torch.cat([torch.nn.functional.pad(short, (4, 0)), long])
    mask = torch.arange(7) >= torch.tensor([[4], [0], [0]])
    batch = model.generate(ids, attention_mask=mask, past_key_values=joined.detach(), max_new_tokens=5)
    assert_equal(batch[:, -5:], expected)
    first = joined.split()[0]
    assert first.states[0].F.untyped_storage().nbytes() == first.states[0].F.nbytes
    assert_equal(model.generate(short, past_key_values=first, max_new_tokens=5)[:, -5:], expected[:1])
    stream = fed(model, ids[:, -1:], cache=joined)
    rejoined = TriCoreStream(model, TriCoreCache.join(stream.cache.split()[::-1]))
    assert_equal(generated(rejoined, 5, temperature=0), expected.flip(0))


def test_gradients_pass_through_join_and_split():
    model, ids = make_model(), random_ids(1, 4)
    states = [[x.requires_grad_() for x in state] for state in cache_after(model, ids).states]
    cache = TriCoreCache.join([TriCoreCache(), TriCoreCache(states)]).split()[1]
    gradients = [
        torch.autograd.grad(model(ids, past_key_values=x, labels=ids).loss, states[0])
        for x in (cache, TriCoreCache(states))
    ]
    assert_close(*gradients)


@pytest.mark.parametrize(("other", "cause"), [({}, "different weights"), ({"head_dim": 4}, "different shapes")])
def test_states_of_different_models_are_not_joined(other, cause):
    with pytest.raises(ValueError, match=cause):
        TriCoreCache.join(cache_after(model, random_ids(1, 2)) for model in (make_model(), make_model(**other)))


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": [97, 98]},
        {"eos_token_id": 97, "min_new_tokens": 5, "forced_eos_token_id": 97},
        {"eos_token_id": 256, "stop_strings": ["ab", "cc"]},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "min_p": 0.1},
        {"bad_words_ids": [[97, 98]], "do_sample": False},
    ],
    ids=",".join,
)
def test_rows_choose_and_stop_as_in_generate_and_then_read_no_more(settings):
    model, tokenizer = make_model(vocab_size=257, num_hidden_layers=1, **NO_ROLES), byte_tokenizer()
    config = GenerationConfig(max_new_tokens=12, pad_token_id=255, **{"do_sample": True} | settings)
    config.sequence_bias = [[[x], 6.0] for x in b"abcd"]
    prompt = torch.tensor([list(b"xa"), list(b"bc"), list(b"dd")])
    torch.manual_seed(1)
    expected = model.generate(prompt, config, tokenizer=tokenizer)
    stream = fed(model, prompt)
    torch.manual_seed(1)
    assert_equal(generated(stream, generation_config=config, tokenizer=tokenizer, history=prompt), expected[:, 2:])
    assert_close(stream.cache.states, cache_after(model, expected, attention_mask=expected != 255).states)
    assert stream.ended.any() == ("eos_token_id" in settings)


def test_a_stop_string_needs_no_end_token_and_no_history():
    model, prompt = make_model(vocab_size=257, num_hidden_layers=1, **NO_ROLES), random_ids(3, 2)
    tokenizer, stream = byte_tokenizer(), fed(model, prompt)
    only_two = [x for x in range(257) if chr(x) not in "ab"]
    tokens = generated(stream, 200, stop_strings="abb", tokenizer=tokenizer, suppress_tokens=only_two)
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert [x.index("abb") for x in texts] == [len(x) - 3 for x in texts]
    assert stream.cache.token_counts.tolist() == [2 + len(x) for x in texts]


def test_a_stream_stops_at_the_models_end_token_unless_told_not_to():
    stream = fed(make_model(eos_token_id=list(range(VOCAB))), random_ids(2, 3))
    assert generated(stream, 5).shape == (2, 1)
    assert generated(stream, 5, eos_token_id=None).shape == (2, 5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"num_beams": 2}, "num_beams=2"), ({"temprature": 1}, "not a field"), ({"stop_strings": "a"}, "tokenizer")],
)
def test_settings_that_a_stream_cannot_follow_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        fed(make_model(), random_ids(1, 2)).generate(3, **settings)


def test_continuous_batching_is_refused():
    with pytest.raises(NotImplementedError, match=r"TriCoreCache\.join"):
        make_model().generate_batch([[1, 2]])


def test_the_last_stream_may_leave_and_a_state_may_go_into_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stream = fed(make_model(), random_ids(2, 3))
    stream.save("~/new/state")
    assert (tmp_path / "new" / "state").is_file()
    assert TriCoreCache.load("~/new/state").batch_size == 2
    with pytest.raises(TypeError, match=r"such as stream\.cache"):
        TriCoreCache.join([stream])
    stream.cache.batch_select_indices([])
    assert stream.cache.split() == []


def test_a_model_with_another_head_does_not_take_a_saved_streams_logits(tmp_path):
    model = make_model(dtype=torch.float32)
    stream = fed(model, random_ids(2, 3))
    stream.save(tmp_path / "stream")
    model.lm_head.weight.data *= 1.01
    assert_close(TriCoreStream.load(model, tmp_path / "stream").logits, 1.01 * stream.logits)
