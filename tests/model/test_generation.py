import pytest
import torch
from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

from tests.model.helpers import (
    NEEDS_NO_IDS,
    RESET,
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    make_backend_model,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreCache

PAD = VOCAB - 1
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 2},
    "several beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def generate(model, ids=None, tokens=5, **options):
    torch.manual_seed(1)
    return model.generate(ids, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_continuation(actual, expected):
    """The logits too: a lost state often leaves a small model's choice of token as it was."""
    assert_close(actual.logits, expected.logits, torch.float32)
    assert_equal(*(output.sequences[:, -len(expected.logits) :] for output in (actual, expected)))


def left_padded(length=6, pads=3):
    ids, mask = torch.randint(PAD, (2, length)), torch.ones(2, length, dtype=torch.long)
    ids[0, :pads], mask[0, :pads] = PAD, 0
    return ids, mask


def test_greedy_search_takes_the_argmax_of_one_pass():
    model, ids = make_model(), random_ids(2, 4)
    sequences = model.generate(input_ids=ids, max_new_tokens=6)
    assert_equal(sequences, torch.cat([ids, model(sequences).logits[:, 3:-1].argmax(-1)], 1))


@every_mode
def test_cached_and_uncached_generation_agree(mode):
    model, (ids, mask) = make_model(), left_padded()
    assert_same_continuation(*(generate(model, ids, attention_mask=mask, use_cache=x, **mode) for x in (True, False)))


@pytest.mark.parametrize("mode", ["sampling", "beams"])
def test_cached_and_uncached_generation_agree_on_each_backend(device, mode):
    model, ids = make_backend_model(device), random_ids(1, 2, device)
    assert_same_continuation(*(generate(model, ids, 3, use_cache=x, **MODES[mode]) for x in (True, False)))


@pytest.mark.parametrize("inferred", [False, True], ids=["given mask", "mask from the pad token"])
def test_left_padding(inferred):
    model, (ids, mask) = make_model(), left_padded()
    batch = generate(model, ids, pad_token_id=PAD, attention_mask=None if inferred else mask)
    for row, start in enumerate((3, 0)):
        alone = generate(model, ids[row, None, start:])
        assert_close([x[row] for x in batch.logits], [x[0] for x in alone.logits], torch.float32)


def test_a_config_that_training_left_without_a_cache_generates_the_same():
    model, ids = make_model(), random_ids(2, 4)
    expected = generate(model, ids)
    model.config.use_cache = False
    assert_same_continuation(generate(model, ids), expected)


def test_a_token_with_a_role_is_never_hidden_as_padding():
    model, ids = make_model(), torch.tensor([[3, RESET, 4]])
    with pytest.raises(ValueError, match="pad_token_id 0 has a role"):
        generate(model, ids, pad_token_id=RESET)
    with_mask = generate(model, ids, pad_token_id=RESET, attention_mask=torch.ones_like(ids))
    assert_same_continuation(with_mask, generate(model, ids))
    assert_equal(generate(model, ids, eos_token_id=RESET).logits[0], with_mask.logits[0])


def test_a_streamer_gets_every_token():
    class Streamer(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            self.append("end")

    streamer = Streamer()
    sequences = make_model().generate(random_ids(1, 3), max_new_tokens=4, streamer=streamer)
    assert streamer == [*sequences[0].tolist(), "end"]


@pytest.mark.parametrize("mode", ["greedy", "beams"])
@pytest.mark.parametrize("pads", [0, 3])
def test_chunked_prefill(mode, pads):
    model, (ids, mask), lengths = make_model(), left_padded(5, pads), []
    expected = generate(model, ids, attention_mask=mask, **MODES[mode])
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert_same_continuation(generate(model, ids, attention_mask=mask, prefill_chunk_size=2, **MODES[mode]), expected)
    assert lengths == [2, 2, 1, 1, 1, 1, 1]


def test_classifier_free_guidance_carries_its_own_state():
    model, ids, negative = make_model(), random_ids(1, 4), random_ids(1, 2)
    output = generate(model, ids, guidance_scale=2.0, negative_prompt_ids=negative, output_scores=True)
    new = output.sequences[:, 4:-1]
    wanted, unwanted = (model(torch.cat([x, new], 1)).logits[0, -1].log_softmax(-1) for x in (ids, negative))
    assert_close(output.scores[-1][0].double(), 2 * wanted - unwanted, torch.float32)


@pytest.mark.parametrize("with_ids", [False, True], ids=["alone", "beside the ids"])
def test_generating_from_embeddings(with_ids):
    model, ids = make_model(**{} if with_ids else NEEDS_NO_IDS), random_ids(2, 4)
    output = generate(model, ids if with_ids else None, inputs_embeds=model.get_input_embeddings()(ids))
    assert_same_continuation(output, generate(model, ids))


def test_speculative_decoding_is_refused(device):
    model, ids = make_model(device), random_ids(1, 4, device)
    for options in ({"assistant_model": make_model(device)}, {"prompt_lookup_num_tokens": 2}):
        with pytest.raises(ValueError, match=r"(?i)assisted.generation"):
            model.generate(ids, max_new_tokens=3, **options)


def test_drafting_for_another_model_is_refused():
    target = GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, n_embd=8, n_layer=1, n_head=1, n_positions=32)).eval()
    with pytest.raises(ValueError, match="cannot draft"):
        target.generate(random_ids(1, 4), max_new_tokens=6, assistant_model=make_model(dtype=torch.float32))


@every_mode
@pytest.mark.parametrize("pads", [0, 3])
@pytest.mark.parametrize("start", [0, 4], ids=["whole prompt", "unread tokens"])
def test_continuing_from_a_cache(mode, pads, start):
    model, (ids, mask) = make_model(), left_padded(9, pads)
    cache = cache_after(model, ids[:, :4], attention_mask=mask[:, :4])
    continued = generate(model, ids[:, start:], attention_mask=mask, past_key_values=cache, **mode)
    assert_same_continuation(continued, generate(model, ids, attention_mask=mask, **mode))
    # A cache that had to be expanded is left as it was; otherwise it has read all but the last token.
    is_expanded = "num_beams" in mode or "num_return_sequences" in mode
    assert (cache.batch_size, cache.seen_tokens) == (2, 4 if is_expanded else 13)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_continuing_from_the_output_of_generate(name):
    model, ids = make_model(), random_ids(2, 4)
    first = generate(model, ids)
    prompt = torch.cat([first.sequences, random_ids(2, 2)], 1)
    assert_same_continuation(generate(model, prompt, **{name: first.past_key_values}), generate(model, prompt))


def test_an_empty_cache_is_filled():
    model, ids, cache = make_model(), random_ids(2, 4), TriCoreCache()
    config = GenerationConfig(max_new_tokens=3)
    sequences = model.generate(ids, config, past_key_values=cache)
    assert_close(cache.states, cache_after(model, sequences[:, :-1]).states)


IDS = torch.tensor([[3, 4, 5, 6, 7, 8, 9, 10]])
REFUSED = {
    "exactly the tokens read": ({"ids": IDS[:, :3]}, "prompt has only 3"),
    "a few new tokens": ({"ids": IDS[:, 3:5]}, "prompt has only 2"),
    "many new tokens": ({"ids": IDS[:, 3:]}, "does not start with them"),
    "new tokens with their own mask": ({"ids": IDS[:, 3:], "attention_mask": torch.ones(1, 5)}, "does not start with"),
    "tokens read, now masked": ({"ids": IDS, "attention_mask": (IDS != 4).long()}, "does not start with them"),
    "a mask of another width": ({"ids": IDS, "attention_mask": torch.ones(1, 9)}, "attention_mask has"),
    "a flat mask": ({"ids": IDS, "attention_mask": torch.ones(8)}, "attention_mask has"),
    "another batch size": ({"ids": IDS.repeat(2, 1)}, "batch size 1"),
    "no prompt": ({"bos_token_id": 3}, "needs a prompt"),
    "use_cache=False": ({"ids": IDS, "use_cache": False}, "use_cache=False"),
    "chunked prefill": ({"ids": IDS, "prefill_chunk_size": 2}, "prefill_chunk_size"),
    "embeddings": ({"inputs_embeds": torch.ones(1, 8, 10).double(), "attention_mask": None}, "inputs_embeds"),
}


@pytest.mark.parametrize(("options", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_continuation_that_would_be_wrong_is_refused(options, cause):
    model = make_model(**NEEDS_NO_IDS)
    cache = cache_after(model, IDS[:, :3])
    states = list(cache.states)
    with pytest.raises(ValueError, match=cause):
        generate(model, past_key_values=cache, **options)
    assert_equal((cache.states, cache.seen_tokens), (states, 3))


def test_a_cache_that_read_embeddings_continues_only_with_unread_tokens():
    model = make_model(**NEEDS_NO_IDS)
    cache = cache_after(model, None, inputs_embeds=model.get_input_embeddings()(IDS[:, :3]))
    with pytest.raises(ValueError, match="only the unread tokens"):
        generate(model, IDS, past_key_values=cache)
    continued = generate(model, IDS[:, 3:], attention_mask=torch.ones_like(IDS), past_key_values=cache)
    assert_same_continuation(continued, generate(model, IDS))


def test_the_cache_of_a_beam_search_does_not_pass_for_that_of_its_result():
    model = make_model()
    output = generate(model, IDS, num_beams=3)
    with pytest.raises(ValueError, match="batch size 3"):
        generate(model, output.sequences, past_key_values=output.past_key_values)


def test_embeddings_cannot_be_prefilled_in_chunks():
    with pytest.raises(ValueError, match="prefill_chunk_size"):
        generate(make_model(**NEEDS_NO_IDS), inputs_embeds=torch.ones(1, 5, 10).double(), prefill_chunk_size=2)
