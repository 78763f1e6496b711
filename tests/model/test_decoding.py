"""Single tokens through `TriCoreStream`: plain, replayed, graphed or compiled, they give the model's own logits."""

import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.model.helpers import TEXT_BLOCK, VOCAB, assert_close, cache_after, make_model, random_ids
from tricore_hf import TriCoreForCausalLM, TriCoreStream, block_tricore

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def no_plain_calls():
    return mock.patch.object(block_tricore, "project", side_effect=AssertionError("a plain call"))


def feed_singly(stream, ids):
    return torch.stack([stream.feed(token) for token in ids.split(1, 1)], 1)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("where", DEVICES)
def test_the_fast_step_equals_one_pass_and_follows_the_weights(where, batch):
    settings = TEXT_BLOCK | {"tie_word_embeddings": True} if batch > 1 else {}
    model, ids = make_model(where, torch.float32, **settings), random_ids(batch, 30, where)
    stream = TriCoreStream(model, compile=True)
    start = feed_singly(stream, ids[:, :10])
    branch = stream.cache.detach()
    with no_plain_calls():
        rest = feed_singly(stream, ids[:, 10:])
    assert_close(torch.cat([start, rest], 1), model(ids).logits)
    assert_close(branch.states, cache_after(model, ids[:, :10]).states)
    assert torch.equal(stream.cache.checksum, cache_after(model, ids).checksum)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    assert not stream.feed(ids[:, :1]).any()


@pytest.mark.parametrize("where", DEVICES)
def test_single_tokens_mix_with_longer_feeds_and_a_replaced_state(where):
    model, ids = make_model(where, torch.float32), random_ids(2, 70, where)
    stream = TriCoreStream(model)
    feed_singly(stream, ids[:, :25])
    stream.feed(ids[:, 25:30])
    assert_close(feed_singly(stream, ids[:, 30:40]), model(ids).logits[:, 30:40])
    stream.cache.batch_select_indices([1])
    assert_close(feed_singly(stream, ids[1:, 40:]), model(ids).logits[1:, 40:])
    with pytest.raises(ValueError, match="batch size"):
        stream.feed(ids[:, :1])


@pytest.mark.gpu
def test_decoding_goes_on_after_a_failed_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=torch.OutOfMemoryError))
    model, ids = make_model("cuda", torch.float32), random_ids(2, 30, "cuda")
    assert_close(feed_singly(stream := TriCoreStream(model), ids), model(ids).logits)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        stream.feed(torch.full((2, 1), VOCAB))


@pytest.mark.parametrize("where", DEVICES)
def test_generate_shares_the_fast_step_which_does_not_keep_the_model_alive(where):
    model, prompts = make_model(where, torch.float32, **TEXT_BLOCK), random_ids(2, 5, where)
    settings = {"max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    with torch.inference_mode():
        model.generate(prompts[:1], **settings)
    with mock.patch.object(block_tricore, "Gates", side_effect=block_tricore.Gates) as block:
        output = model.generate(prompts[1:], **settings)
    assert block.call_count == model.config.num_hidden_layers  # for the prompt
    assert_close(torch.stack(output.logits, 1), model(output.sequences).logits[:, 4:-1], torch.float32)
    model.lm_head.register_forward_hook(lambda *_, owner=model: None)
    model.generate(prompts, max_new_tokens=3)
    assert pickle.loads(pickle.dumps(vars(model)["_replays"])) is None
    alive = weakref.ref(model)
    del model, block, output
    gc.collect()
    assert alive() is None


def norm_of(model):
    return model.base_model.model.model.norm


CHANGES = {
    "a hook": lambda model: model.lm_head.register_forward_hook(lambda module, given, output: -output),
    "a module": lambda model: setattr(model.base_model.model.model, "norm", torch.nn.Identity()),
    "a forward": lambda model: setattr(norm_of(model), "forward", torch.neg),
    "a setting": lambda model: setattr(norm_of(model), "eps", 1.0),
    "the config": lambda model: setattr(model.config, "enable_delta_rule", False),
    "a parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
    "a parameter's data": lambda model: setattr(norm_of(model).bias, "data", norm_of(model).bias + 1),
    "a parameter's view": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data[:5]),
    "the dtype": lambda model: model.double(),
    "another adapter": lambda model: model.set_adapter("other"),
    "a scaled adapter": lambda model: model.base_model.model.model.layers[0].out_proj.scale_layer(3),
    "a merged adapter": lambda model: model.merge_adapter(),
    "no adapter": lambda model: model.disable_adapter_layers(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("where", DEVICES)
def test_the_fast_step_notices_a_changed_model(where, change):
    lora = LoraConfig(target_modules=["out_proj"], init_lora_weights=False)
    model, ids = get_peft_model(make_model(where, torch.float32, num_hidden_layers=1), lora), random_ids(1, 30, where)
    model.add_adapter("other", lora)
    stream = TriCoreStream(model)
    feed_singly(stream, ids[:, :24])
    with no_plain_calls():
        feed_singly(stream, ids[:, 24:26])
    change(model)
    expected = model(ids[:, 26:], past_key_values=stream.cache.detach()).logits
    assert_close(feed_singly(stream, ids[:, 26:]), expected, torch.float32)


class Keeper(torch.nn.Module):
    def forward(self, x):
        self.last = x
        return x


def test_code_that_the_replay_cannot_see_is_still_run(monkeypatch):
    class Tempered(TriCoreForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits * outside["scale"]
            return output

    def check(model, change):
        outside["scale"], stream = 1, TriCoreStream(model)
        feed_singly(stream, ids[:, :3])
        change()
        expected = model(ids[:, 3:], past_key_values=stream.cache.detach()).logits
        assert_close(feed_singly(stream, ids[:, 3:]), expected)

    outside, ids = {}, random_ids(1, 6)
    subclassed, patched, keeping, plain = (make_model(dtype=torch.float32, num_hidden_layers=1) for _ in range(4))
    subclassed.__class__, patched.model.norm.forward = Tempered, lambda x: x * outside["scale"]
    check(subclassed, lambda: outside.update(scale=3))
    check(patched, lambda: outside.update(scale=3))
    keeping.model.norm = Keeper()
    assert_close(TriCoreStream(keeping).feed(ids[:, :1]), keeping.lm_head(keeping.model.norm.last[:, 0]))
    check(plain, lambda: monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, x: x))


def test_a_model_made_in_inference_mode_has_the_fast_step():
    with torch.inference_mode():
        stream, ids = TriCoreStream(make_model(dtype=torch.float32)), random_ids(1, 4)
        first = feed_singly(stream, ids[:, :1])
        with no_plain_calls():
            logits = torch.cat([first, feed_singly(stream, ids[:, 1:])], 1)
        assert_close(logits, stream.model(ids).logits)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 0.7}, {"temperature": 2.0, "top_k": 4, "top_p": 0.8}], ids=str
)
def test_the_stream_samples_as_generate_does(settings):
    model, prompt = make_model(), random_ids(3, 5)
    sampling = {"do_sample": True, "top_k": 0} | settings if settings["temperature"] else {}
    torch.manual_seed(1)
    expected = model.generate(prompt, max_new_tokens=12, **sampling)
    stream = TriCoreStream(model)
    stream.feed(prompt)
    torch.manual_seed(1)
    tokens = [*stream.generate(5, **settings), *stream.generate(7, **settings)]
    assert torch.equal(torch.stack(tokens, 1), expected[:, 5:])
    assert_close(stream.cache.states, cache_after(model, expected).states)


def test_generating_needs_a_prompt():
    with pytest.raises(ValueError, match="at least one token"):
        TriCoreStream(make_model()).generate(3)


@pytest.mark.parametrize(
    "change",
    [
        lambda stream: setattr(stream, "cache", stream.cache.detach()),
        lambda stream: stream.cache.batch_select_indices([1, 0]),
        lambda stream: stream.model(random_ids(2, 1), past_key_values=stream.cache),
    ],
)
def test_the_logits_follow_a_changed_cache(change):
    stream = TriCoreStream(make_model())
    stream.feed(random_ids(2, 4))
    change(stream)
    assert_close(stream.logits, stream.model.lm_head(stream.cache.last_output))
    stream.cache.reset()
    with pytest.raises(ValueError, match="at least one token"):
        stream.generate(3)


def test_a_wholly_masked_row_keeps_its_logits():
    stream = TriCoreStream(make_model())
    before = stream.feed(random_ids(2, 4))
    after = stream.feed(random_ids(2, 2), torch.tensor([[0, 0], [1, 0]]))
    assert (after == before).all(1).tolist() == [True, False]
