"""A state belongs to the weights that made it."""

import copy
import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from tests.model.helpers import assert_close, cache_after, make_model, perturb, random_ids
from tricore_hf import TriCoreCache, TriCoreStream, modeling_tricore

IDS = torch.tensor([[3, 4, 5, 6, 7]])
USES = {
    "forward": lambda model, cache: model(IDS[:, 3:], past_key_values=cache),
    "backbone": lambda model, cache: model.model(IDS[:, 3:], past_key_values=cache),
    "generate": lambda model, cache: model.generate(IDS, past_key_values=cache, max_new_tokens=1),
    "beams": lambda model, cache: model.generate(IDS, past_key_values=cache, max_new_tokens=1, num_beams=2),
    "stream": lambda model, cache: TriCoreStream(model, cache).feed(IDS[:, 3:4]),
}


@pytest.fixture
def model():
    return make_model(dtype=torch.float32, num_hidden_layers=1)


@pytest.fixture
def other():
    return make_model(dtype=torch.float32, num_hidden_layers=1)


@pytest.fixture
def path(model, tmp_path):
    cache_after(model, IDS[:, :3]).save(tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_another_model_refuses_a_state_unless_it_is_told_to_take_it(model, other, path, use):
    in_memory = cache_after(model, IDS[:, :3])
    TriCoreCache.load(path).save(path)
    for cache in (TriCoreCache.load(path), in_memory, copy.deepcopy(in_memory), pickle.loads(pickle.dumps(in_memory))):
        with pytest.raises(ValueError, match=r"other weights.*check_weights=False"):
            use(other, cache)
        assert cache.seen_tokens == 3
        use(model, cache)
    use(other, TriCoreCache.load(path, check_weights=False))


def test_a_compiled_model_checks_too(model, other, path):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(USES["forward"](compiled, TriCoreCache.load(path)).logits, model(IDS).logits[:, 3:])
    USES["forward"](compiled, cache_after(copy.deepcopy(model), IDS[:, :3]))
    (foreign := cache_after(other, IDS[:, :3])).save(path)
    for cache in (TriCoreCache.load(path), foreign):
        with pytest.raises(Exception, match="other weights"):
            USES["forward"](compiled, cache)


def test_the_same_weights_take_it_however_they_are_loaded(model, path, tmp_path):
    model.save_pretrained(tmp_path / "model")
    for kind, dtype in [(AutoModel, torch.float64), (AutoModelForCausalLM, torch.bfloat16)]:
        cache = TriCoreCache.load(path)
        kind.from_pretrained(tmp_path / "model", dtype=dtype)(IDS[:, 3:], past_key_values=cache)
        cache.save(path)
    assert USES["forward"](model, TriCoreCache.load(path)).past_key_values.seen_tokens == 9


def test_weights_that_changed_after_reading_do_not_claim_the_state(model, path):
    cache = cache_after(model, IDS[:, :3])
    perturb(model)
    cache.save(path)
    with pytest.raises(ValueError, match="other weights"):
        USES["forward"](model, TriCoreCache.load(path))


def test_a_state_that_training_carries_resumes_with_the_weights_saved_beside_it(model, path):
    cache = model.train()(IDS[:, :3]).past_key_values.detach()
    perturb(model)
    cache.save(path)
    assert USES["forward"](copy.deepcopy(model), TriCoreCache.load(path)).past_key_values.seen_tokens == 5


def test_weights_are_hashed_once_for_a_loaded_state_and_never_for_a_step(model, path, monkeypatch):
    calls, digest = [], modeling_tricore.weights_digest
    monkeypatch.setattr(modeling_tricore, "weights_digest", lambda *given: calls.append(1) or digest(*given))
    model.generate(IDS, past_key_values=copy.deepcopy(cache_after(model, IDS[:, :3])), max_new_tokens=5)
    assert not calls
    model.generate(IDS, past_key_values=TriCoreCache.load(path), max_new_tokens=5)
    assert len(calls) == 1


def test_a_file_keeps_the_count_of_each_row_and_may_hold_more(model, path):
    cache_after(model, random_ids(2, 3), attention_mask=torch.tensor([[1, 0, 0], [1, 1, 1]])).save(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path) | {"logits": torch.zeros(2, 13)}, path, metadata | {"note": "more"})
    cache = TriCoreCache.load(path)
    TriCoreStream(model, cache).feed(random_ids(2, 1))
    assert (cache.seen_tokens, cache.token_counts.tolist()) == (4, [2, 4])
