import math

import pytest
import torch

from tests.model.helpers import assert_close, assert_equal, cache_after, make_config, random_ids
from tricore_hf import TriCoreBlock, TriCoreConfig, TriCoreForCausalLM
from tricore_hf.configuration_tricore import REFERENCE_SETTINGS
from tricore_hf.reference import convert_tensors, import_reference

WIDTH = 128


def assert_drawn_with(weight, std):
    """Mean 0 and this deviation, within five standard errors."""
    error = 5 / math.sqrt(weight.numel())
    assert abs(weight.mean()) < error * std
    assert weight.std().item() == pytest.approx(std, rel=error)


def assert_linear_default(weight):
    bound = 1 / math.sqrt(weight.shape[1])
    assert weight.abs().max() <= bound
    assert_drawn_with(weight, bound / math.sqrt(3))


@pytest.fixture(params=["in a model", "alone"])
def make_block(request):
    def make(**settings):
        config = TriCoreConfig(**settings)
        block = TriCoreBlock(config) if request.param == "alone" else TriCoreForCausalLM(config).model.layers[0]
        return block.requires_grad_(False)

    return make


@pytest.mark.parametrize("settings", [{}, REFERENCE_SETTINGS], ids=["ours", "reference"])
def test_what_both_initialisations_share(make_block, settings):
    block = make_block(**settings)
    assert_equal(block.base_decay, torch.linspace(1, 3, WIDTH))
    assert_equal(block.fast_lr, torch.full([4], 2.2))
    assert_equal(block.fast_decay, torch.full([4], 4.5))
    assert not block.gate_offset_proj.bias.any()
    for gate, bias in ((block.write_gate, 1.0), (block.trace_gate, 0.0)):
        assert_drawn_with(gate.down.weight, 0.02)
        assert_equal(gate.down.bias, torch.full([4], bias))
        assert_linear_default(gate.up.weight)
    for layer in (block.surprise_proj, block.router, block.out_proj, block.mlp.up, block.mlp.down):
        assert_linear_default(layer.weight)
    assert_linear_default(block.address_proj.weight[:WIDTH])


def test_our_offsets_start_at_zero(make_block):
    block = make_block()
    assert not any(x.any() for x in (block.address_proj.weight[WIDTH:], block.hop, block.gate_offset_proj.weight))


def test_the_embedding_the_table_and_the_head():
    model = TriCoreForCausalLM(TriCoreConfig()).requires_grad_(False)
    assert_drawn_with(model.model.embed_tokens.weight, 1.0)
    assert_linear_default(model.lm_head.weight)
    assert not model.model.token_roles.table.any()
    assert model.config.role_penalty is None


def test_the_reference_settings_draw_like_the_reference():
    tricore = import_reference()
    first, second = (convert_tensors(tricore.TriCoreLM(256, WIDTH, 2).state_dict(), 2) for _ in range(2))
    ours = TriCoreForCausalLM(TriCoreConfig(num_hidden_layers=2, **REFERENCE_SETTINGS)).state_dict()
    assert ours.keys() == first.keys()
    for name, weight in ours.items():
        if torch.equal(first[name], second[name]):
            assert torch.equal(weight, first[name]), name
            continue
        # The two-sample Kolmogorov-Smirnov test, at a level of about 1e-5.
        mine, theirs = (x.flatten().sort().values for x in (weight, first[name]))
        rank_gap = (torch.searchsorted(theirs, mine) - torch.arange(len(mine))).abs().max()
        assert rank_gap < 3.5 * math.sqrt(len(mine)), name


@pytest.mark.parametrize(("given", "expected"), [(30, [30.0, 30.0]), ([2.5, 30], [2.5, 30.0])])
def test_the_decay_is_one_value_or_one_per_head(given, expected):
    model = TriCoreForCausalLM(make_config(fast_decay_init=given))
    assert [layer.fast_decay.tolist() for layer in model.model.layers] == [expected] * 2


def test_a_weight_that_a_checkpoint_lacks_is_initialised_alone(tmp_path):
    model = TriCoreForCausalLM(make_config(zero_init_offsets=False))
    weights = model.state_dict()
    missing = {"model.layers.0.base_decay", "model.layers.1.mlp_norm.weight", "model.token_roles.table"}
    model.save_pretrained(tmp_path, state_dict={name: x for name, x in weights.items() if name not in missing})
    assert_close(TriCoreForCausalLM.from_pretrained(tmp_path, zero_init_offsets=True).state_dict(), weights)


def test_the_parameter_count():
    assert TriCoreForCausalLM(TriCoreConfig(vocab_size=64, hidden_size=64, head_dim=16)).num_parameters() == 61_851


@pytest.mark.parametrize(("width", "head_size", "size"), [(64, 16, 4_608), (128, 32, 17_408)])
def test_the_size_of_the_state(width, head_size, size, monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "torch")  # spares compiling kernels for another head size
    model = TriCoreForCausalLM(TriCoreConfig(hidden_size=width, head_dim=head_size))
    assert cache_after(model, random_ids(1, 2)).nbytes == size
    assert cache_after(model, random_ids(3, 2)).nbytes == 3 * size


def test_the_start_for_text():
    model = TriCoreForCausalLM(TriCoreConfig(text_init=True, tie_word_embeddings=True, num_hidden_layers=2))
    assert_drawn_with(model.lm_head.weight.detach(), 0.02)
    for block in model.requires_grad_(False).model.layers:
        assert_equal(block.base_decay, torch.linspace(-3, 3, WIDTH))
        assert_equal(block.output_norm.weight, torch.full([WIDTH], 0.1))
    ids = torch.randint(256, (4, 32))
    assert model(ids, labels=ids).loss.item() == pytest.approx(math.log(256), abs=0.2)


def test_the_trace_gate_and_the_readout_start_where_they_are_told(make_block):
    block = make_block(trace_gate_init=3, readout_init=64)
    assert_equal(block.trace_gate.down.bias, torch.full([4], 3.0))
    assert_linear_default(block.out_proj.weight / 64)


def test_orthogonal_addresses_do_not_overlap():
    config = TriCoreConfig(vocab_size=48, hidden_size=64, num_heads=2, head_dim=64, orthogonal_init=True)
    model = TriCoreForCausalLM(config).model.requires_grad_(False)
    weight = model.layers[0].address_proj.weight
    for head in weight[:128].split(64):
        addresses = model.embed_tokens.weight @ head.T
        torch.testing.assert_close(addresses @ addresses.T, torch.eye(48) * 64 / 3, rtol=0, atol=1e-3)
    assert not weight[128:].any()


def test_no_initialisation_touches_loaded_weights(tmp_path):
    model = TriCoreForCausalLM(make_config(zero_init_offsets=False))
    weights = model.state_dict()
    model.save_pretrained(tmp_path, state_dict={name: x for name, x in weights.items() if "mlp_norm" not in name})
    settings = {"text_init": True, "orthogonal_init": True, "readout_init": 9, "trace_gate_init": 3}
    assert_equal(TriCoreForCausalLM.from_pretrained(tmp_path, **settings).state_dict(), weights)


def test_the_gate_gain_scales_both_kinds_of_offset():
    usual, gentle = (TriCoreForCausalLM(make_config(zero_init_offsets=False, gate_gain=x)) for x in (8, 1))
    torch.nn.init.normal_(usual.model.token_roles.table, std=0.1)
    weights = usual.state_dict()
    gentle.load_state_dict({k: 8 * x if "gate_offset" in k or "table" in k else x for k, x in weights.items()})
    ids = random_ids(2, 9)
    assert_close(gentle(ids).logits, usual(ids).logits)
