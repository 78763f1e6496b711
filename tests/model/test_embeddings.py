import pytest
import torch

from tests.model.helpers import (
    NEEDS_NO_IDS,
    VOCAB,
    assert_close,
    assert_equal,
    assert_same_output,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreForCausalLM


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("tied", [False, True])
def test_tying_survives_saving(tied, tmp_path):
    model = make_model(**{"tie_word_embeddings": True} if tied else {})
    model.save_pretrained(tmp_path)
    loaded = TriCoreForCausalLM.from_pretrained(tmp_path)
    assert is_tied(model) == is_tied(loaded) == tied
    assert_equal(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "settings", [{}, NEEDS_NO_IDS, {"use_token_gate_table": False}, {"tie_word_embeddings": True}], ids=str
)
@pytest.mark.parametrize("size", [9, 20])
def test_resizing_keeps_what_the_remaining_tokens_do(settings, size, tmp_path):
    model, ids, shared = make_model(**settings), random_ids(2, 12) % 9, min(size, VOCAB)
    before, was_tied = model(ids).logits, is_tied(model)
    model.resize_token_embeddings(size, mean_resizing=False)
    assert_close(model(ids).logits[..., :shared], before[..., :shared])
    assert is_tied(model) == was_tied

    every_token = torch.arange(size)[None]
    output = model(every_token, labels=every_token, output_gates=True)
    assert output.logits.shape == (1, size, size)
    assert output.gates[0].write[:, 2:].all()
    model.save_pretrained(tmp_path)
    assert_same_output(TriCoreForCausalLM.from_pretrained(tmp_path), model, every_token)


def test_resizing_to_a_multiple():
    model = make_model().model
    model.resize_token_embeddings(pad_to_multiple_of=8)
    assert model.token_roles.table.shape == (16, 4)
    assert model(torch.tensor([[15]])).last_hidden_state.isfinite().all()


def test_resizing_cannot_drop_a_token_that_has_a_role():
    model = make_model(hold_trace_token_ids=[9])
    with pytest.raises(ValueError, match="token 9, which has a role"):
        model.resize_token_embeddings(9)
    assert model.config.vocab_size == model.get_input_embeddings().num_embeddings == VOCAB
