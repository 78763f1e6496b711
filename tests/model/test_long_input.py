"""No call of the backbone grows with the length of a prompt."""

import pytest
import torch

from tests.model.helpers import NEEDS_NO_IDS, VOCAB, assert_close, assert_equal, cache_after, make_model, random_ids
from tests.model.test_generation import generate
from tricore_hf import inputs_tricore

LENGTH = 50


@pytest.fixture
def model():
    return make_model(num_hidden_layers=1, **NEEDS_NO_IDS)


def read_eight_at_a_time(model, monkeypatch):
    """Returns the lengths of the calls from here on."""
    lengths = []
    monkeypatch.setattr(inputs_tricore, "_PIECE_TOKENS", {"cpu": 1})
    monkeypatch.setattr(inputs_tricore, "_SHORTEST_PIECE", 8)
    model.model.norm.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    return lengths


@pytest.mark.parametrize("case", ["plain", "beams", "no cache", "padded", "packed", "embeddings", "from a cache"])
def test_generate_reads_in_pieces(model, case, monkeypatch):
    ids = random_ids(2, LENGTH)

    def run():
        options = {
            "beams": {"num_beams": 2},
            "no cache": {"use_cache": False},
            "padded": {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[5], [LENGTH]])).float()},
            "packed": {"position_ids": torch.arange(LENGTH).expand(2, -1) % 21},
            "embeddings": {"inputs_embeds": model.get_input_embeddings()(ids)},
            "from a cache": {"past_key_values": cache_after(model, ids[:, :3])},
        }
        return generate(model, None if case == "embeddings" else ids, 2, **options.get(case, {})).logits

    expected, lengths = run(), read_eight_at_a_time(model, monkeypatch)
    assert_close(run(), expected)
    assert max(lengths) == 8


def test_a_prompt_is_read_in_pieces_by_default(model):
    lengths = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    model.generate(random_ids(1, 5000), max_new_tokens=2)
    assert lengths == [1024] * 4 + [904, 1]


@torch.no_grad()
def test_a_fault_in_a_later_piece_leaves_the_cache_as_it_was(model, monkeypatch):
    ids, cache = random_ids(1, LENGTH), cache_after(model, random_ids(1, 3))
    ids[0, -1], states = VOCAB, cache.states
    read_eight_at_a_time(model, monkeypatch)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model(ids, past_key_values=cache, logits_to_keep=1)
    assert_equal((cache.states, cache.seen_tokens), (states, 3))


@torch.no_grad()
def test_outputs_for_every_position_are_whole(model, monkeypatch):
    ids = random_ids(1, LENGTH)
    read_eight_at_a_time(model, monkeypatch)
    assert model(ids, logits_to_keep=1, output_hidden_states=True).hidden_states[0].shape[1] == LENGTH
    assert model(ids, logits_to_keep=1, output_gates=True).gates[0].surprise.shape[1] == LENGTH
    assert model(ids, logits_to_keep=1, use_cache=False).past_key_values is None
