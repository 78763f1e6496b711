import pytest
import torch

from tests.model.helpers import (
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_backend_model,
    make_model,
    random_ids,
)

# Pads on the left, on the right and in between.
MASK = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0, 1]]).bool()


@torch.no_grad()
def test_a_padded_row_equals_the_row_alone(device):
    model, ids, mask = make_backend_model(device), random_ids(3, 7, device), MASK.to(device)
    padded, alone = model(ids, mask.long()), model(ids[mask].view(3, 4))
    assert_close(padded.logits[mask], alone.logits.flatten(0, 1))
    assert_close(padded.past_key_values.states, alone.past_key_values.states)
    assert padded.past_key_values.get_seq_length() == 7


@torch.no_grad()
@pytest.mark.parametrize("first_column", [0, 3], ids=["mask with history", "mask of the chunk"])
def test_pads_in_a_later_chunk(device, first_column):
    model, ids, mask = make_backend_model(device), random_ids(1, 7, device), MASK[2:].to(device)
    cache = cache_after(model, ids[:, :3], attention_mask=mask[:, :3])
    later = model(ids[:, 3:], mask[:, first_column:], past_key_values=cache)
    alone = model(ids[mask][None])
    assert_close((later.logits[mask[:, 3:]], cache.states), (alone.logits[0, 2:], alone.past_key_values.states))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_pads_change_no_gradient(mask_dtype):
    model, ids = make_model(), random_ids(3, 7)
    padded = gradients(model, model(ids, MASK.to(mask_dtype)).logits[MASK].square().sum())
    assert_close(padded, gradients(model, model(ids[MASK].view(3, 4)).logits.square().sum()))


@torch.no_grad()
def test_packed_documents_do_not_leak(device):
    model, documents = make_backend_model(device), random_ids(3, 3, device, lowest=2)
    ids = documents.view(1, 9).repeat(2, 1)
    ids[1, 3:6] = (ids[1, 3:6] + 1) % VOCAB
    logits = model(ids, position_ids=torch.arange(9, device=device)[None] % 3).logits.view(2, 3, 3, VOCAB)
    assert_close(logits[0], model(documents).logits)
    assert_close(logits[1, [0, 2]], logits[0, [0, 2]])
    assert not torch.allclose(logits[1, 1], logits[0, 1])


def test_a_document_start_wipes_a_cache_in_every_layer():
    model, ids = make_model(), random_ids(2, 5)
    cache = cache_after(model, random_ids(2, 4))
    packed, alone = model(ids, position_ids=torch.arange(5)[None], past_key_values=cache), model(ids)
    assert_close((packed.logits, cache.states), (alone.logits, alone.past_key_values.states))


def test_a_pad_at_position_zero_starts_no_document():
    model, ids = make_model(), random_ids(3, 7)
    assert_equal(model(ids, MASK, position_ids=MASK.long()).logits, model(ids, MASK).logits)
