"""The same function as bedrock-tricore, which is called as a black box."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.model.helpers import FLAGS, VOCAB, assert_close, gradients, perturb, random_ids
from tricore_hf import from_reference
from tricore_hf.reference import convert_tensors, import_reference

tricore = import_reference()

DECLARED_ROLES = {"separator_token": 1, "syntax_tokens": (0, 2), "reset_trace_tokens": (0,)}


def logits_and_gradients(model, ids, targets):
    logits = model(ids)[0]
    return logits, gradients(model, cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"))


def assert_parity(lm, ids, monkeypatch):
    dtype, targets = lm.embedding.weight.dtype, random_ids(*ids.shape)
    logits, their_gradients = logits_and_gradients(lm, ids, targets)
    expected = logits, convert_tensors(their_gradients, len(lm.layers))
    model = from_reference(lm)
    for backend in ("torch", "numba"):
        monkeypatch.setenv("TRICORE_BACKEND", backend)
        assert_close(logits_and_gradients(model, ids, targets), expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("roles", [{}, DECLARED_ROLES], ids=["plain", "roles"])
@pytest.mark.parametrize("flags", list(itertools.product([True, False], repeat=4)), ids=str)
def test_logits_and_gradients(flags, roles, layers, dtype, monkeypatch):
    lm = tricore.TriCoreLM(VOCAB, 20, layers, 5, **dict(zip(FLAGS, flags, strict=True)), **roles)
    ids = torch.tensor([[5, 1, 7, 0, 2, 5, 1, 9], [0, 3, 3, 1, 4, 0, 3, 1]])
    assert_parity(perturb(lm.to(dtype)), ids, monkeypatch)


@pytest.mark.parametrize("max_loops", [1, 3])
def test_rows_longer_than_a_chunk(max_loops, monkeypatch):
    lm = tricore.TriCoreLM(VOCAB, 24, 1, 16, max_loops, **DECLARED_ROLES)
    assert_parity(perturb(lm.double()), random_ids(2, 70), monkeypatch)


def test_the_import_is_a_copy():
    lm = tricore.TriCoreLM(VOCAB, 20, 1, 5).eval()
    model, ids = from_reference(lm), random_ids(1, 6)
    expected = lm(ids)[0]
    perturb(lm)
    assert not model.training
    assert_close(model(ids).logits, expected, torch.float32)


def autonomous(**options):
    return perturb(tricore.TriCoreLM(64, 20, 1, 5, autonomous_syntax=True, **options).double())


@pytest.mark.parametrize(
    ("generator", "options", "no_write", "hold"),
    [
        ("generate_associative_recall_batch", {}, [0], []),
        ("generate_3hop_recall_batch", {}, [0], []),
        ("generate_stateful_mutation_batch", {"autonomous_entity_max_freq": 8}, [0, 59], [59]),
    ],
)
def test_autonomous_syntax_becomes_fixed_roles(generator, options, no_write, hold):
    lm, (samples, unseen) = autonomous(**options), getattr(tricore, generator)(8)[0].chunk(2)
    model = from_reference(lm, samples.tolist())
    config = model.config
    assert (config.no_write_token_ids, config.hold_trace_token_ids) == (no_write, hold)
    assert config.reset_trace_token_ids == [0]
    assert_close(model(unseen).logits, lm(unseen)[0])


@pytest.mark.parametrize("samples", [None, []])
def test_autonomous_syntax_is_refused_without_samples(samples):
    with pytest.raises(ValueError, match="Pass `samples`"):
        from_reference(autonomous(), samples)


def test_autonomous_syntax_is_refused_when_no_fixed_roles_reproduce_it():
    with pytest.raises(ValueError, match="logits differ"):
        from_reference(autonomous(), tricore.generate_stateful_mutation_batch(4)[0])


def test_another_kind_of_model_is_refused():
    with pytest.raises(TypeError, match="TriCoreLM, got Linear"):
        from_reference(torch.nn.Linear(2, 2))
