import pytest
import torch

from tests.model.helpers import HOLD, NEEDS_NO_IDS, RESET, assert_close, assert_equal, make_model, random_ids
from tricore_hf import discover_roles


def program(statements):
    """`LET x = y ;`, with LET 2, = 1 and ; 0."""
    return [x for i in range(statements) for x in (2, 100 + i, 1, 200 + i, 0)]


@pytest.mark.parametrize("container", [list, torch.tensor, iter])
def test_discovery_tells_keywords_separators_and_delimiters_apart(container):
    assert discover_roles(container([program(8)] * 3)) == {
        "no_write_token_ids": [0, 1, 2],
        "hold_trace_token_ids": [1],
        "reset_trace_token_ids": [0],
    }


@pytest.mark.parametrize(("count", "length", "found"), [(5, 20, []), (6, 20, [0]), (9, 109, []), (10, 109, [0])])
def test_a_structural_token_appears_six_times_and_in_a_tenth_of_the_row(count, length, found):
    assert discover_roles([[*range(1, length - count + 1), *[0] * count]])["no_write_token_ids"] == found


def test_half_of_the_sequences_is_not_enough():
    assert discover_roles([program(8), program(2)])["no_write_token_ids"] == []
    assert discover_roles([program(8), program(9), program(2)])["no_write_token_ids"] == [0, 1, 2]
    assert discover_roles([program(8), [*program(8), 99]])["reset_trace_token_ids"] == []


@pytest.mark.parametrize("sequences", [[], [[]], [1, 2], [[1.5]], ["text"], torch.zeros(2, 3, 4).long()], ids=str)
def test_discovery_refuses_what_is_not_sequences_of_ids(sequences):
    with pytest.raises(ValueError, match="non-empty sequences of token ids"):
        discover_roles(sequences)


@pytest.mark.parametrize("table", [True, False])
def test_roles_close_their_gates_exactly_in_every_layer(table):
    ids = torch.tensor([[5, HOLD, 6, RESET]])
    for gates in make_model(use_token_gate_table=table)(ids, output_gates=True).gates:
        assert (gates.write[0] == 0).tolist() == [[closed] * 2 for closed in (False, True, False, True)]
        assert (gates.trace[0] == 0).tolist() == [[closed] * 2 for closed in (False, True, False, False)]


def test_a_penalty_is_subtracted_from_the_logit():
    model, ids = make_model(role_penalty=0), torch.tensor([[HOLD]])
    free = model(ids, output_gates=True).gates[0]
    model.config.role_penalty = 3
    penalised = model(ids, output_gates=True).gates[0]
    assert_close((penalised.write.logit(), penalised.trace.logit()), (free.write.logit() - 3, free.trace.logit() - 3))


def test_embeddings_stand_in_for_ids_only_without_roles_and_table():
    ids, plain, with_roles = random_ids(2, 6), make_model(**NEEDS_NO_IDS), make_model()
    assert_equal(plain(inputs_embeds=plain.get_input_embeddings()(ids)).logits, plain(ids).logits)
    embeddings = with_roles.get_input_embeddings()(ids)
    assert_equal(with_roles(ids, inputs_embeds=embeddings).logits, with_roles(ids).logits)
    assert not torch.allclose(with_roles(ids, inputs_embeds=-embeddings).logits, with_roles(ids).logits)
