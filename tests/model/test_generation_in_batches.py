"""Each row of a batch generates what it does alone: padded on any side, and continued after it has ended early."""

import pytest
import torch

from tests.model.helpers import VOCAB, assert_close, assert_equal, cache_after, make_model
from tests.model.test_generation import PAD, generate
from tests.model.test_padding_and_packing import MASK
from tricore_hf import TriCoreCache, TriCoreStream

SETTINGS = {
    "greedy": {},
    "beams": {"num_beams": 2},
    "no cache": {"use_cache": False},
    "chunks": {"prefill_chunk_size": 2},
    "processors": {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_pads_on_any_side(settings):
    model, ids = make_model(), torch.randint(3, (3, 7)).masked_fill(~MASK, PAD)
    options = {"pad_token_id": PAD, "suppress_tokens": [PAD], "output_scores": True} | settings
    batch, alone = (
        generate(model, ids, attention_mask=MASK, **options),
        generate(model, ids[MASK].view(3, 4), **options),
    )
    assert_close(batch.scores, alone.scores)
    assert_equal(batch.sequences, torch.cat([ids, alone.sequences[:, 4:]], 1))


def test_pads_that_only_their_id_shows():
    model, ids = make_model(), torch.randint(PAD, (3, 7)).masked_fill(~MASK, PAD)
    assert_close(generate(model, ids, pad_token_id=PAD).logits, generate(model, ids[MASK].view(3, 4)).logits)


def ending_early(model, ids, steps, pad, end, **options):
    """Generate four tokens, with each row ending at its step. Returns the output and each row without its filler."""

    def script(row, so_far):
        return [end] if len(so_far) - ids.shape[1] == steps[row] else list(range(2, end))

    output = generate(model, ids, 4, prefix_allowed_tokens_fn=script, eos_token_id=end, pad_token_id=pad, **options)
    return output, torch.arange(output.sequences.shape[1]) <= ids.shape[1] + torch.tensor(steps)[:, None]


END, STEPS = VOCAB - 2, [0, 2, 3, 9]
either_pad = pytest.mark.parametrize("pad", [PAD, END], ids=["own pad", "pad is the end"])


def logits_alone(model, ids, mask):
    return torch.stack([model(row[kept][None]).logits[0, -1] for row, kept in zip(ids, mask, strict=True)])


@either_pad
@pytest.mark.parametrize("new", [0, 2])
@pytest.mark.parametrize("how", ["masked", "mask of ones", "no mask", "unread tokens", "saved", "forward", "stream"])
def test_a_row_that_ended_early_continues_as_it_does_alone(pad, new, how, tmp_path):
    model = make_model()
    first, mask = ending_early(model, torch.randint(END, (4, 3)), STEPS, pad, END)
    cache = first.past_key_values
    assert cache.token_counts.tolist() == [4, 6, 6, 6]
    ids = torch.cat([first.sequences, torch.randint(END, (4, new))], 1)
    mask = torch.cat([mask, torch.ones(4, new, dtype=torch.bool)], 1)
    if how == "saved":
        cache.save(tmp_path / "state")
        cache = TriCoreCache.load(tmp_path / "state")
    if how == "forward":
        logits = model(ids[:, 6:], past_key_values=cache).logits[:, -1]
    elif how == "stream":
        logits = TriCoreStream(model, cache).feed(ids[:, 6:])
    else:
        given = {"mask of ones": torch.ones_like(ids), "no mask": None}.get(how, mask)
        prompt, tokens = ids[:, 6 * (how == "unread tokens") :], {"eos_token_id": END, "pad_token_id": pad}
        logits = generate(model, prompt, 1, attention_mask=given, past_key_values=cache, **tokens).logits[0]
    assert_close(logits.double(), logits_alone(model, ids, mask), torch.float32)


@either_pad
def test_rows_end_early_in_several_turns(pad):
    model, ids, cache = make_model(), torch.randint(END, (4, 3)), TriCoreCache()
    mask = torch.ones_like(ids, dtype=torch.bool)
    for steps in (STEPS, STEPS[::-1], STEPS):
        output, kept = ending_early(model, ids, steps, pad, END, past_key_values=cache)
        assert_close(output.logits[0].double(), logits_alone(model, ids, mask), torch.float32)
        mask = torch.cat([mask, kept[:, ids.shape[1] :], torch.ones(4, 2, dtype=torch.bool)], 1)
        ids = torch.cat([output.sequences, torch.randint(END, (4, 2))], 1)


@pytest.mark.gpu
def test_a_saved_batch_with_an_ended_row_continues_on_a_gpu(tmp_path):
    model = make_model("cuda", torch.float32)
    first, mask = ending_early(model, torch.randint(END, (4, 3)).cuda(), STEPS, PAD, END)
    first.past_key_values.save(tmp_path / "state")
    cache, tokens = TriCoreCache.load(tmp_path / "state"), {"eos_token_id": END, "pad_token_id": PAD}
    logits = generate(model, first.sequences, 1, past_key_values=cache, **tokens).logits[0]
    assert_close(logits, logits_alone(model, first.sequences, mask.cuda()))


def test_a_row_that_another_criterion_stops_reads_no_filler():
    model, ids = make_model(), torch.randint(END, (2, 3))
    stop = [lambda so_far, *_: torch.tensor([so_far.shape[1] == 4, False])]
    output = generate(model, ids, stopping_criteria=stop, eos_token_id=END, pad_token_id=PAD, suppress_tokens=[END])
    output.past_key_values.batch_select_indices([0])
    assert_close(output.past_key_values.states, cache_after(model, output.sequences[:1, :4]).states)


def test_a_row_with_nothing_to_continue_from_is_refused():
    model, ids = make_model(), torch.randint(END, (2, 4))
    cache = TriCoreCache(cache_after(model, ids[:, :3]).states, 3)
    with pytest.raises(ValueError, match="at least one unread, unmasked token in each row"):
        generate(model, ids[:, 3:], attention_mask=torch.tensor([[1, 1, 1, 0], [1] * 4]), past_key_values=cache)
