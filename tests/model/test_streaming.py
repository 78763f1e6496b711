import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.model.helpers import (
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    make_backend_model,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreStream


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_any_split_equals_one_pass(lengths):
    model, ids = make_model(), random_ids(2, sum(lengths))
    stream, whole = TriCoreStream(model), model(ids)
    logits = torch.stack([stream.feed(piece) for piece in ids.split(lengths, 1)], 1)
    assert_close(logits, whole.logits[:, torch.tensor(lengths).cumsum(0) - 1])
    assert_close(stream.cache.states, whole.past_key_values.states)


def test_a_stream_continues_a_cache_and_takes_ids_from_the_cpu(device):
    model, ids = make_backend_model(device), random_ids(1, 5, device)
    cache = cache_after(model, ids[:, :3])
    assert_close(TriCoreStream(model, cache).feed(ids[:, 3:].cpu()), model(ids).logits[:, -1])
    assert cache.seen_tokens == 5


def test_a_long_feed_runs_in_pieces_of_one_size_and_keeps_only_the_state():
    model, ids, lengths = make_model(num_hidden_layers=1), random_ids(4, 2000), []
    expected = model(ids).logits[:, -1]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    stream = TriCoreStream(model)
    assert_close(stream.feed(ids), expected)
    assert lengths == [256] * 7 + [208]
    assert not any(x.requires_grad for x in stream.cache.states[0])
    assert sum(x.untyped_storage().nbytes() for x in stream.cache.states[0]) == 4 * (10 + 50 + 10) * 8


def test_each_row_gets_the_logits_after_its_last_unmasked_token():
    model, ids = make_model(), random_ids(3, 800)
    mask = torch.rand(3, 800) < 0.8
    mask[0, 5:], mask[1, :700], mask[1, -1], mask[2, -1] = False, False, True, False
    expected = [model(row[kept][None]).logits[0, -1] for row, kept in zip(ids, mask, strict=True)]
    assert_close(TriCoreStream(model).feed(ids, mask.long()), torch.stack(expected))


def test_generate_continues_a_stream():
    model, ids = make_model(), random_ids(2, 8)
    mask = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1], [1] * 8])
    stream = TriCoreStream(model)
    stream.feed(ids[:, :5], mask[:, :5])
    options = {"attention_mask": mask, "max_new_tokens": 4}
    assert_equal(model.generate(ids, past_key_values=stream.cache, **options), model.generate(ids, **options))


def test_a_refused_feed_reads_nothing():
    stream, ids = TriCoreStream(make_model()), random_ids(1, 5000)
    with pytest.raises(ValueError, match="attention_mask must have the shape"):
        stream.feed(ids, torch.ones(1, 4999))
    ids[0, -1] = VOCAB
    with pytest.raises(ValueError, match="outside the vocabulary"):
        stream.feed(ids)
    assert stream.cache.seen_tokens == 0
