"""The thirteen laws of the architecture."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from tests.model.helpers import (
    FLAGS,
    HOLD,
    NO_ROLES,
    RESET,
    TEXT_BLOCK,
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreCache, discover_roles

SATURATED = 1e3  # a logit whose sigmoid is exactly 1


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def one_layer(**overrides):
    model = make_model(num_hidden_layers=1, **overrides)
    return model, model.model.layers[0]


def step(model, token, state):
    """What a one-layer model does with one token: its addresses and gates, what it recalls, and the new state."""
    block, recalled = model.model.layers[0], []
    ids = torch.tensor([[token]])
    with block.out_proj.register_forward_pre_hook(lambda _, inputs: recalled.append(inputs[0])):
        output = model(ids, past_key_values=TriCoreCache([state]), output_gates=True)
    u = block.input_norm(model.model.embed_tokens(ids))
    base, *offsets = block.address_proj(u).view(4, *state.p.shape)
    query, key, value = (unit(base) + 0.15 * offset for offset in offsets)
    return SimpleNamespace(
        query=unit(query),
        key=unit(key),
        value=value,
        gates=output.gates[0],
        recalled=recalled[0].view_as(state.p),
        state=output.past_key_values.states[0],
    )


def unit(x):
    return normalize(x, dim=-1)


def read(fast, key):
    return (fast @ key[..., None])[..., 0]


def some_state(model):
    return cache_after(model, torch.tensor([[3, 4, 5, 6, 7]])).states[0]


@pytest.mark.parametrize("settings", [{}, TEXT_BLOCK], ids=str)
def test_law_1_the_state_is_exactly_three_tensors(settings):
    model, ids = make_model(**settings), random_ids(3, 9, lowest=2)
    states = cache_after(model, ids[:, :5]).states
    assert [[x.shape for x in state] for state in states] == [[(3, 10), (3, 2, 5, 5), (3, 2, 5)]] * 2
    expected = model(ids).logits[:, 5:]
    assert_close(model(ids[:, 5:], past_key_values=TriCoreCache(states)).logits, expected)
    for name, tensor in states[0]._asdict().items():
        without = TriCoreCache([states[0]._replace(**{name: 0 * tensor}), states[1]])
        assert not torch.allclose(model(ids[:, 5:], past_key_values=without).logits, expected)


def test_law_2_the_state_size_does_not_depend_on_the_length():
    model = make_model()
    for length in (1, 7, 200):
        cache = cache_after(model, random_ids(1, length))
        held = sum(x.untyped_storage().nbytes() for state in cache.states for x in state)
        assert held == cache.nbytes == 2 * (10 + 50 + 10) * 8


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, NO_ROLES, TEXT_BLOCK, {"role_penalty": 8}, *({flag: False} for flag in FLAGS)], ids=str
)
def test_law_3_no_token_changes_an_earlier_output(settings, training):
    model, ids = make_model(**settings).train(training), random_ids(1, 70)
    logits = model(ids).logits
    for position in (1, 30, 69):
        edited = ids.clone()
        edited[:, position:] = (ids[:, position:] + 1) % VOCAB
        changed = model(edited).logits
        assert_equal(changed[:, :position], logits[:, :position])
        assert not torch.allclose(changed[:, position], logits[:, position])


def test_law_4_a_read_sees_the_write_of_its_own_step():
    model, _ = one_layer(max_loops=0)
    before = some_state(model)
    after = step(model, 8, before._replace(F=0 * before.F))
    opening = after.gates.trace[0, :, :, None]
    assert after.recalled.abs().max() > 0.01
    assert_close(after.recalled, read(after.state.F, unit(opening * after.query + (1 - opening) * before.p)))


@pytest.mark.parametrize("offsets", [0, 1], ids=["without offsets", "with offsets"])
def test_law_5_query_key_and_value_are_offsets_from_one_address(offsets):
    model, block = one_layer(max_loops=0, enable_surprise_gate=False, zero_init_offsets=False)
    block.address_proj.weight[10:] *= offsets
    block.fast_lr.fill_(SATURATED)
    before = some_state(model)
    after = step(model, 8, before._replace(F=0 * before.F))
    trace, stored = after.state.p, read(after.state.F, before.p)
    assert_close((trace, stored, after.recalled), (after.key, after.value, read(after.state.F, after.query)))
    assert torch.allclose(trace, stored) == (not offsets)


def test_law_6_there_are_no_positions():
    model, ids = make_model(), random_ids(2, 6)
    logits = model(ids).logits
    assert_equal(model(ids, position_ids=torch.randint(1, 10**6, (2, 6))).logits, logits)
    assert_equal(model(ids, past_key_values=TriCoreCache(seen_tokens=10**9)).logits, logits)


def test_law_6_there_is_no_softmax_over_positions(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    normalised = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if "softmax" in function.__name__ or "attention" in function.__name__:
                normalised.append(args[0].shape[kwargs["dim"] if "dim" in kwargs else args[1]])
            return function(*args, **kwargs)

    model, ids = make_model(max_loops=2), random_ids(1, 7)
    with Recorder():
        model(ids)
    assert normalised == [3, 3]  # each layer's router, over its three reads


@pytest.mark.parametrize("max_loops", [0, 1, 3])
def test_law_7_there_are_exactly_max_loops_rereads_and_the_router_only_weights_them(max_loops):
    model, block = one_layer(max_loops=max_loops, enable_surprise_gate=False)
    before = some_state(model)
    first = step(model, 8, before)
    reads = [read(first.state.F, first.query)]
    for hop in block.hop:
        reads.append(read(first.state.F, unit(reads[-1] + read(hop, reads[-1]))))
    assert len(reads) == max_loops + 1
    assert_close(first.recalled, torch.stack(reads, -1) @ first.gates.hop_weights.flatten())
    for chosen, expected in enumerate(reads):
        block.router.bias.zero_()[chosen] = SATURATED
        assert_close(step(model, 8, before).recalled, expected)


@pytest.mark.parametrize(("bias", "lowest", "highest"), [(-SATURATED, 0, 0), (0, 0.01, 0.99), (SATURATED, 1, 1)])
def test_law_8_the_write_gate_can_only_lower_the_rate(bias, lowest, highest):
    model, block = one_layer()
    block.write_gate.down.bias.fill_(bias)
    before = some_state(model)
    after = step(model, 8, before._replace(F=0 * before.F))
    gate = after.gates.write.flatten()
    assert lowest <= gate.min() <= gate.max() <= highest
    assert_close(read(after.state.F, before.p), (block.fast_lr.sigmoid() * gate)[:, None] * after.value)


def test_law_9_a_closed_trace_gate_reads_the_held_key_and_keeps_it():
    model, _ = one_layer(max_loops=0)
    before = some_state(model)
    after = step(model, HOLD, before)
    assert not after.gates.trace.any()
    assert_close((after.state.p, after.recalled), (before.p, read(after.state.F, before.p)))


@pytest.mark.parametrize("flag", FLAGS)
def test_law_10_ablations_keep_the_parameter_count(flag):
    whole, ablated, ids = make_model(), make_model(**{flag: False}), random_ids(1, 12)
    ablated.load_state_dict(whole.state_dict())
    assert ablated.num_parameters() == whole.num_parameters()
    assert not torch.allclose(ablated(ids).logits, whole(ids).logits)


@given(st.permutations(range(30)))
def test_law_11_role_discovery_commutes_with_a_permutation_of_the_vocabulary(renaming):
    sequences = [[x for i in range(8) for x in (2, 3 + i + shift, 1, 15 + i, 0)] for shift in range(3)]
    roles = discover_roles(sequences)
    assert all(roles.values())
    renamed = discover_roles([[renaming[x] for x in row] for row in sequences])
    assert renamed == {name: sorted(renaming[x] for x in ids) for name, ids in roles.items()}


@pytest.mark.parametrize("delta", [True, False])
def test_law_12_the_delta_write_replaces_and_the_hebbian_write_adds(delta):
    model, block = one_layer(enable_delta_rule=delta, enable_surprise_gate=False)
    block.fast_lr.fill_(SATURATED)
    block.fast_decay.fill_(SATURATED)
    before = some_state(model)
    before = before._replace(F=torch.randn_like(before.F))
    after = step(model, 8, before)
    assert_close(read(after.state.F, before.p), after.value + (0 if delta else read(before.F, before.p)))


def test_law_13_a_trace_reset_zeroes_only_the_trace():
    resetting, plain = make_model(), make_model(reset_trace_token_ids=[])
    plain.load_state_dict(resetting.state_dict())
    ids = torch.tensor([[3, 4, 5, RESET]])
    for reset, kept in zip(cache_after(resetting, ids).states, cache_after(plain, ids).states, strict=True):
        assert all(x.any() for x in kept)
        assert_equal(reset, (kept.h, kept.F, 0 * kept.p))
