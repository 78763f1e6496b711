import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import Cache

from tests.model.helpers import (
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_backend_model,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreCache
from tricore_hf.cache_tricore import token_checksum


def in_pieces(model, pieces):
    cache = TriCoreCache()
    return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1), cache


def contents(cache):
    return cache.states, cache.seen_tokens, cache.checksum


def test_a_split_equals_one_pass_in_logits_state_and_gradients(device):
    model, ids = make_backend_model(device), random_ids(1, 8, device)
    whole = model(ids)
    logits, cache = in_pieces(model, ids.split([3, 1, 4], 1))
    assert_close((logits, cache.states), (whole.logits, whole.past_key_values.states))
    assert_equal(contents(cache)[1:], contents(whole.past_key_values)[1:])
    assert_close(gradients(model, logits.square().sum()), gradients(model, whole.logits.square().sum()))


@torch.no_grad()
@given(st.lists(st.integers(1, 70), min_size=2, max_size=4))
def test_any_split_equals_one_pass(lengths):
    model, ids = make_model(), random_ids(2, sum(lengths))
    whole, (logits, cache) = model(ids), in_pieces(model, ids.split(lengths, 1))
    assert_close((logits, cache.states), (whole.logits, whole.past_key_values.states))
    assert_equal(contents(cache)[1:], contents(whole.past_key_values)[1:])


def test_the_state_can_be_differentiated(device):
    model, ids = make_model(device, torch.float64, num_hidden_layers=1), random_ids(1, 5, device, lowest=2)
    state = [x.requires_grad_() for x in cache_after(model, ids[:, :3]).states[0]]

    def loss(state):
        return model(ids[:, 3:], past_key_values=TriCoreCache([state])).logits.square().sum()

    directions, step = [torch.randn_like(x) for x in state], 1e-6
    slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss(state), state), directions, strict=True))
    ahead, behind = (loss([x + sign * step * d for x, d in zip(state, directions, strict=True)]) for sign in (1, -1))
    assert slope.item() == pytest.approx((ahead - behind).item() / (2 * step), rel=1e-6)


def test_a_saved_state_resumes_exactly(device, tmp_path):
    model, ids = make_backend_model(device), random_ids(1, 5, device)
    cache = cache_after(model, ids[:, :3])
    cache.save(tmp_path / "state")
    loaded = TriCoreCache.load(tmp_path / "state")
    assert_equal(contents(loaded), contents(cache))
    assert_equal(*(model(ids[:, 3:], past_key_values=x).logits for x in (loaded, cache)))


def test_an_empty_state_can_be_saved_over_another(tmp_path):
    cache = cache_after(make_model(), random_ids(1, 3))
    cache.save(tmp_path / "state")
    earlier = TriCoreCache.load(tmp_path / "state")
    TriCoreCache().save(tmp_path / "state")
    assert contents(TriCoreCache.load(tmp_path / "state")) == ([], 0, None)
    assert_equal(contents(earlier), contents(cache))


def test_a_bad_state_file_names_its_fault(tmp_path):
    path = tmp_path / "state"
    with pytest.raises(FileNotFoundError):
        TriCoreCache.load(path)
    cache_after(make_model(), random_ids(1, 3)).save(path)
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(tensors, tmp_path / "weights")
    save_file(tensors, tmp_path / "newer", metadata | {"format_version": "3"})
    save_file({name: x for name, x in tensors.items() if name != "1.F"}, tmp_path / "incomplete", metadata)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    faults = {"weights": "not a saved TriCore state", "newer": "version 3", "incomplete": "damaged", "cut": "truncated"}
    for name, fault in faults.items():
        with pytest.raises(ValueError, match=fault):
            TriCoreCache.load(tmp_path / name)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
@pytest.mark.parametrize("backbone", [False, True])
def test_both_names_for_the_cache(name, backbone):
    model, ids = make_model().model if backbone else make_model(), random_ids(2, 6)
    cache = cache_after(model, ids[:, :4])
    output = model(ids[:, 4:], **{name: cache})
    assert_close(output[0], model(ids)[0][:, 4:])
    assert output.past_key_values is cache
    assert name in model.config.keys_to_ignore_at_inference


def test_a_cache_is_returned_only_on_request():
    ids = random_ids(1, 3)
    assert make_model()(ids, use_cache=False).past_key_values is None
    assert make_model(use_cache=False)(ids).past_key_values is None
    assert make_model(use_cache=False)(ids, use_cache=True).past_key_values.get_seq_length() == 3


@pytest.mark.parametrize("duplicate", [TriCoreCache.detach, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_branches_off(duplicate):
    model, ids = make_model(), random_ids(1, 6)
    cache = cache_after(model, ids[:, :3])
    branch = duplicate(cache)
    model(random_ids(1, 2), past_key_values=cache)
    assert_close(model(ids[:, 3:], past_key_values=branch).logits, model(ids).logits[:, 3:])


def test_a_cache_made_by_the_code_in_an_older_checkpoint_is_continued_in_place():
    model, ids = make_model(), random_ids(1, 6)
    known = cache_after(model, ids[:, :3])
    older = type("TriCoreCache", (Cache,), {"check_fits": None})(layers=[])
    older.states, older.seen_tokens, older.checksum = contents(known)
    assert_close(model(ids[:, 3:], past_key_values=older).logits, model(ids).logits[:, 3:])
    assert older.seen_tokens == 6


def test_detach_cuts_the_history():
    cache = make_model()(random_ids(1, 3)).past_key_values
    assert not any(x.requires_grad for state in cache.detach().states for x in state)
    assert all(x.requires_grad for state in cache.states for x in state)


@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 0]), [2, 0, 0]),
        ("batch_select_indices", torch.tensor([1]), [1]),
        ("batch_select_indices", [2, 1], [2, 1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
)
def test_choosing_rows(method, argument, rows):
    model, ids = make_model(), random_ids(3, 4)
    cache = cache_after(model, ids)
    getattr(cache, method)(argument)
    assert_close(contents(cache), contents(cache_after(model, ids[rows])))


def test_a_reset_cache_starts_afresh_at_any_batch_size():
    model, ids = make_model(), random_ids(3, 4)
    cache = cache_after(model, random_ids(1, 2))
    cache.reset()
    assert_equal(contents(cache_after(model, ids, past_key_values=cache)), contents(cache_after(model, ids)))


def test_a_cache_cannot_be_rolled_back():
    cache = cache_after(make_model(), random_ids(1, 4))
    assert not cache.is_croppable
    assert not cache.is_compileable
    for roll_back in (lambda: cache.crop(2), cache.activate_past_recording):
        with pytest.raises(NotImplementedError, match="cannot be rolled back"):
            roll_back()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_the_checksum_depends_on_the_unmasked_tokens_alone(lengths):
    ids = random_ids(1, sum(lengths))
    mask = torch.rand(ids.shape) < 0.6
    mask[0, 0], checksum = True, None
    for piece, kept in zip(ids.split(lengths, 1), mask.split(lengths, 1), strict=True):
        checksum = token_checksum(piece, kept, checksum)
    assert checksum.item() == token_checksum(ids[mask][None]).item()
    assert checksum.item() != token_checksum(torch.cat([torch.tensor([0]), ids[mask]])[None]).item()
