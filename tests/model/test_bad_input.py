"""Each error names its cause."""

import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import DynamicCache

from tests.model.helpers import NO_ROLES, VOCAB, assert_equal, cache_after, make_config, make_model, random_ids
from tricore_hf import TriCoreCache, TriCoreForCausalLM, TriCoreStream

IDS = torch.tensor([[3, 4, 5], [6, 7, 8]])
BAD_IDS = {
    "no tokens": (IDS[:, :0], "input_ids is empty"),
    "no rows": (IDS[:0], "input_ids is empty"),
    "too high": (IDS + 5, f"holds {VOCAB}, outside the vocabulary"),
    "negative": (IDS - 4, "holds -1, outside the vocabulary"),
    "one axis": (IDS[0], r"\[batch, length\], got \[3\]"),
    "three axes": (IDS[None], r"\[batch, length\], got \[1, 2, 3\]"),
    "floats": (IDS.float(), "int64 or int32, got torch.float32"),
    "a list": (IDS.tolist(), "must be a tensor"),
}
BAD_ARGUMENTS = {
    "no input": ({"input_ids": None}, "Pass input_ids or inputs_embeds"),
    "mask length": ({"attention_mask": torch.ones(2, 4)}, r"attention_mask must have the shape \[2, 3\], or \[2, 5\]"),
    "mask rows": ({"attention_mask": torch.ones(1, 3)}, "attention_mask must have the shape"),
    "square mask": ({"attention_mask": torch.ones(2, 1, 3, 3)}, "attention_mask must have the shape"),
    "positions": ({"position_ids": torch.arange(3)}, "position_ids must have the shape"),
    "labels' shape": ({"labels": IDS[:, 1:]}, "labels must have the input's shape"),
    "labels' values": ({"labels": IDS + 5}, f"labels holds {VOCAB}, outside the vocabulary"),
    "labels' type": ({"labels": IDS.float()}, "labels must be a tensor of int64"),
    "embeddings' width": ({"inputs_embeds": torch.ones(2, 3, 9)}, r"inputs_embeds must have the shape .*10\]"),
    "embeddings' length": ({"inputs_embeds": torch.ones(2, 4, 10)}, "input_ids .* and inputs_embeds .* differ"),
    "negative logits_to_keep": ({"logits_to_keep": -1}, "logits_to_keep"),
    "position to keep": ({"logits_to_keep": torch.tensor([3])}, "index 3 is out of bounds"),
    "batch size": ({"input_ids": IDS[:1]}, "cache has batch size 2, and the input has batch size 1"),
    "two caches": ({"cache": TriCoreCache()}, "not as both"),
} | {name: ({"input_ids": ids}, cause) for name, (ids, cause) in BAD_IDS.items()}
BAD_SETTINGS = [
    ({"vocab_size": 0}, "vocab_size must be at least 1"),
    ({"hidden_size": 1}, "hidden_size must be at least 2"),
    ({"num_hidden_layers": 0}, "num_hidden_layers must be at least 1"),
    ({"num_heads": 0}, "num_heads must be at least 1"),
    ({"head_dim": -5}, "head_dim must be at least 1"),
    ({"max_loops": -1}, "max_loops must be at least 0"),
    ({"head_dim": 5.0}, "head_dim"),
    ({"enable_delta_rule": "no"}, "enable_delta_rule"),
    ({"fast_decay_init": [1, 2, 3]}, "one for each of the 2 heads"),
    ({"fast_decay_init": float("inf")}, "fast_decay_init must be one finite number"),
    ({"role_penalty": -1}, "role_penalty must be None or"),
    ({"role_penalty": float("nan")}, "role_penalty must be None or"),
    ({"hold_trace_token_ids": [VOCAB]}, rf"hold_trace_token_ids holds \[{VOCAB}\], outside the vocabulary"),
    ({"no_write_token_ids": [-1]}, r"no_write_token_ids holds \[-1\]"),
    ({"pad_token_id": 0}, "pad_token_id 0 is also in"),
]


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("arguments", "cause"), BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS)
def test_a_bad_call_leaves_the_cache_as_it_was(model, arguments, cause):
    cache = cache_after(model, IDS[:, :2])
    before = cache.detach()
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        model(**{"input_ids": IDS, "past_key_values": cache} | arguments)
    assert_equal((cache.states, cache.seen_tokens, cache.checksum), (before.states, 2, before.checksum))


@pytest.mark.parametrize("part", ["model.layers.1", "lm_head"])
def test_an_interrupted_call_leaves_the_cache_as_it_was(model, part):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = cache_after(model, IDS)
    before = cache.detach()
    with model.get_submodule(part).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS, past_key_values=cache)
    assert_equal((cache.states, cache.seen_tokens), (before.states, 3))


@pytest.mark.parametrize(("ids", "cause"), BAD_IDS.values(), ids=BAD_IDS)
def test_bad_ids_in_generate_and_in_a_stream(model, ids, cause):
    for call in (lambda: model.generate(ids, max_new_tokens=1), lambda: TriCoreStream(model).feed(ids)):
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"num_hidden_layers": 1}, "cache has 1 layers, and the model has 2"),
        ({"hidden_size": 12}, r"shapes \(\(2, 12\).* needs \(\(2, 10\)"),
        ({"num_heads": 1}, r"\(2, 1, 5, 5\).* needs .*\(2, 2, 5, 5\)"),
        ({"head_dim": 16}, r"\(2, 2, 16, 16\).* needs .*\(2, 2, 5, 5\)"),
    ],
)
def test_a_cache_of_another_model(model, shape, cause):
    with pytest.raises(ValueError, match=cause):
        model(IDS, past_key_values=cache_after(make_model(**shape), IDS))


@pytest.mark.parametrize("cache", [DynamicCache(), ()], ids=["DynamicCache", "tuple"])
def test_a_cache_of_another_kind(model, cache):
    for call in (model, model.generate):
        with pytest.raises(TypeError, match=f"needs a TriCoreCache as its cache, got {type(cache).__name__}"):
            call(IDS, past_key_values=cache)


@pytest.mark.parametrize("settings", [NO_ROLES, {"use_token_gate_table": False}], ids=["table", "roles"])
def test_embeddings_without_the_ids_that_a_model_needs(settings):
    with pytest.raises(ValueError, match="needs input_ids"):
        make_model(**settings)(inputs_embeds=torch.ones(1, 2, 10).double())


@pytest.mark.parametrize(("settings", "cause"), BAD_SETTINGS, ids=str)
def test_an_impossible_config(settings, cause, checkpoint):
    with pytest.raises(StrictDataclassError, match=cause):
        make_config(**settings)
    with pytest.raises(StrictDataclassError, match=cause):
        TriCoreForCausalLM.from_pretrained(checkpoint, **settings)


def test_the_smallest_config_runs():
    model = make_model(vocab_size=1, hidden_size=2, num_heads=1, max_loops=0, **NO_ROLES)
    assert model(0 * random_ids(1, 1)).logits.isfinite().all()
