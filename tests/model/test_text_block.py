"""`lookback` and `gated_mlp`, the two options that go beyond the reference's block."""

import pytest
import torch
from torch.nn import functional

from tests.model.helpers import (
    TEXT_BLOCK,
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_backend_model,
    make_config,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreBlock, TriCoreCache, TriCoreForCausalLM


def inputs_of(block, names):
    seen = {}
    for name in names:
        block.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
    return seen


@torch.no_grad()
def test_one_token_follows_the_documented_equations():
    model, plain = (make_model(num_hidden_layers=1, lookback=x, gated_mlp=True) for x in (True, False))
    plain.load_state_dict(model.state_dict(), strict=False)
    state, token = cache_after(model, torch.tensor([[3, 4, 5]])).states[0], torch.tensor([[6]])
    block = model.model.layers[0]
    seen = inputs_of(block, ["surprise_proj", "address_proj", "out_proj", "mlp_norm", "output_norm"])
    ours, theirs = (x(token, past_key_values=TriCoreCache([state]), output_gates=True) for x in (model, plain))
    old, new, u, gates = state.h, ours.past_key_values.states[0].h, seen["surprise_proj"], ours.gates[0]
    context, delay = functional.layer_norm(old, [10]), block.lookback.delay

    assert_equal(new, theirs.past_key_values.states[0].h)
    assert_close(seen["address_proj"], u + block.lookback.address_mix * context)
    offsets = [getattr(gates, x).logit() - getattr(theirs.gates[0], x).logit() for x in ("write", "trace")]
    assert_close(torch.stack(offsets, -1).flatten(), block.lookback.gate_proj(context).flatten())
    z = (1 - delay) * new + delay * old + block.out_proj(seen["out_proj"])
    assert_close(seen["mlp_norm"], z)
    gate, value = block.mlp.up(block.mlp_norm(z) + u).split(15, -1)
    assert_close(seen["output_norm"], z + gates.surprise * block.mlp.down(functional.silu(gate) * value))


def test_chunks_give_the_logits_and_gradients_of_one_pass(device):
    model, ids, cache = make_backend_model(device, **TEXT_BLOCK), random_ids(2, 7, device), TriCoreCache()
    chunked = torch.cat([model(x, past_key_values=cache).logits for x in ids.split([3, 1, 3], 1)], 1)
    whole = model(ids).logits
    assert_close(chunked, whole)
    assert_close(gradients(model, chunked.square().mean()), gradients(model, whole.square().mean()))


@torch.no_grad()
def test_it_looks_over_pads_and_never_into_an_earlier_document(device):
    model, ids = make_backend_model(device, **TEXT_BLOCK), random_ids(1, 9, device, lowest=2)
    mask = torch.tensor([[0, 1, 0, 1, 1, 0, 1, 1, 1]], device=device).bool()
    positions = torch.tensor([[0, 0, 0, 1, 2, 0, 0, 1, 2]], device=device)
    logits = model(ids, mask, positions, past_key_values=cache_after(model, ids)).logits
    assert_close(logits[mask].unflatten(0, (2, 3)), model(ids[mask].view(2, 3)).logits)


@pytest.mark.parametrize("made", ["alone", "in a model", "for a checkpoint without it"])
def test_how_lookback_starts(made, tmp_path):
    if made == "alone":
        block = TriCoreBlock(make_config(lookback=True))
    elif made == "in a model":
        block = TriCoreForCausalLM(make_config(lookback=True)).model.layers[0]
    else:
        make_model().save_pretrained(tmp_path)
        block = TriCoreForCausalLM.from_pretrained(tmp_path, lookback=True).model.layers[0]
    assert block.lookback.delay.tolist() == [1, 0] * 5
    assert block.lookback.address_mix.tolist() == [1] * 10
    assert not block.lookback.gate_proj.weight.any()
