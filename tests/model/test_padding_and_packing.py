import pytest
import torch

from tests.model.helpers import (
    NEEDS_NO_IDS,
    TEXT_BLOCK,
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_backend_model,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreStream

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


@pytest.mark.parametrize("logits_to_keep", [0, 1])
@pytest.mark.parametrize("at_pads", [-100, 5, 999])
def test_a_padded_batch_has_the_loss_and_gradients_of_its_rows_alone(at_pads, logits_to_keep):
    model, ids = make_model(dtype=torch.float32), random_ids(3, 7)
    padded, alone = ids.masked_fill(~MASK, at_pads), ids[MASK].view(3, 4)
    loss = model(padded, MASK.long(), labels=padded, logits_to_keep=logits_to_keep).loss
    expected = model(alone, labels=alone).loss
    assert_close((loss, gradients(model, loss)), (expected, gradients(model, expected)))


def test_a_masked_position_is_not_scored_against_a_shifted_label():
    model, ids, targets = make_model(), random_ids(3, 7), random_ids(3, 7)
    alone = model(ids[MASK].view(3, 4), shift_labels=targets[MASK].view(3, 4))
    assert_close(model(ids, MASK, shift_labels=targets).loss, alone.loss)


def test_a_given_number_of_labels_divides_the_loss_of_a_padded_batch():
    model, ids = make_model(), random_ids(3, 7)
    assert_close(model(ids, MASK, labels=ids, num_items_in_batch=90).loss, model(ids, MASK, labels=ids).loss / 10)


def test_a_document_does_not_predict_the_next_one():
    model, documents = make_model(), random_ids(3, 4)
    packed = model(documents.view(1, 12), position_ids=torch.arange(12)[None] % 4, labels=documents.view(1, 12))
    assert_close(packed.loss, model(documents, labels=documents).loss)


def test_a_pad_repeats_the_output_before_it_however_the_row_is_split():
    model, ids = make_model(), random_ids(3, 7)
    whole = model(ids, MASK).logits
    assert not whole[0, :3].any()
    assert_close(whole[:, -1], model(ids[MASK].view(3, 4)).logits[:, -1])
    cache = cache_after(model, ids[:, :4], attention_mask=MASK[:, :4])
    assert_close(model(ids[:, 4:], MASK, past_key_values=cache).logits, whole[:, 4:])


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30])
def test_what_the_embeddings_of_pads_hold_never_matters(device, junk):
    model, mask = make_backend_model(device, **NEEDS_NO_IDS | TEXT_BLOCK), MASK.to(device)
    clean = model.get_input_embeddings()(random_ids(3, 7, device)).detach()

    def results(embeddings):
        output = model(inputs_embeds=embeddings, attention_mask=mask)
        return output.logits, output.past_key_values.states, gradients(model, output.logits.square().sum())

    assert_equal(results(clean.masked_fill(~mask[..., None], junk)), results(clean))


NOT_MASKS = {
    "-inf": MASK.float().log(),
    "lowest float": ~MASK * torch.finfo().min,
    "negative integers": ~MASK * -10000,
    "additive without pads": torch.zeros(3, 7),
    "document numbers": MASK * 2,
    "NaN": MASK / MASK,
}


@pytest.mark.parametrize("mask", NOT_MASKS.values(), ids=NOT_MASKS)
def test_a_mask_of_other_values_than_0_and_1_is_refused(mask):
    model, ids = make_model(), random_ids(3, 7)
    for call in (model, model.model, model.generate, TriCoreStream(model).feed):
        with pytest.raises(ValueError, match="1 at tokens and 0 at pads"):
            call(ids, attention_mask=mask)
