import pytest

from tests.model.helpers import FLAGS, TEXT_BLOCK, assert_close, gradients, make_backend_model, make_model, random_ids
from tricore_hf import TriCoreCache

both_modes = pytest.mark.parametrize("reentrant", [False, True])


def assert_checkpointing_changes_nothing(model, reentrant, compute_loss):
    calls = []
    model.train().model.layers[0].input_norm.register_forward_hook(lambda *_: calls.append(1))
    expected = gradients(model, compute_loss())
    plain_calls = len(calls)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, compute_loss()), expected)
    assert len(calls) == 3 * plain_calls


@both_modes
def test_gradients_flow_through_a_carried_state(device, reentrant):
    model, ids = make_backend_model(device), random_ids(1, 5, device, lowest=2)

    def loss_of_the_second_piece():
        cache = TriCoreCache()
        model(ids[:, :3], past_key_values=cache)
        logits = model(ids[:, 3:], past_key_values=cache).logits
        assert cache.seen_tokens == 5
        return logits.square().sum()

    assert_checkpointing_changes_nothing(model, reentrant, loss_of_the_second_piece)


@both_modes
@pytest.mark.parametrize("settings", [{}, TEXT_BLOCK, *({flag: False} for flag in FLAGS)], ids=str)
def test_the_same_gradients_with_pads_and_a_penalty_on_the_gates(reentrant, settings):
    model, ids = make_model(**settings), random_ids(2, 8)

    def loss():
        output = model(ids, ids != 5, labels=ids, output_gates=True)
        return output.loss + sum(x.square().sum() for gates in output.gates for x in gates)

    assert_checkpointing_changes_nothing(model, reentrant, loss)


def test_returning_a_cache_changes_no_gradient(device):
    model, ids = make_backend_model(device).train(), random_ids(1, 4, device)
    assert_close(*(gradients(model, model(ids, labels=ids, use_cache=x).loss) for x in (True, False)))
