"""Weights of 8 and 4 bits: how far they are rounded, and that every path computes with the same ones."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.model.helpers import TEXT_BLOCK, assert_close, assert_equal, make_model, random_ids
from tests.model.test_decoding import feed_singly, no_plain_calls
from tricore_hf import TriCoreStream, quantisation, quantized, weights_digest
from tricore_hf.quantisation import QuantisedLinear

PRECISIONS = ["int8", "int4"]


@pytest.fixture
def model():
    shape = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return make_model(dtype=torch.float32, **TEXT_BLOCK, **shape)


@pytest.mark.parametrize(("precision", "error", "bits"), [("int8", 0.008, 8.25), ("int4", 0.085, 4.5)])
def test_the_rounding_error_and_the_size(precision, error, bits, monkeypatch):
    layer = torch.nn.Linear(128, 50, bias=False)
    torch.nn.init.normal_(layer.weight).data[7] = 0
    rounded = QuantisedLinear(layer, precision)
    weight = rounded(torch.eye(128)).T
    assert (weight - layer.weight).norm() / layer.weight.norm() < error
    assert not weight[7].any()
    assert 8 * sum(x.nbytes for x in rounded.buffers()) == bits * weight.numel()
    monkeypatch.setattr(quantisation, "_SMALLEST_BF16_PRODUCT", 0)
    monkeypatch.setattr(quantisation, "has_fast_bf16", lambda _: True)
    torch.testing.assert_close(rounded(torch.eye(128)).T, weight, rtol=2**-8, atol=0)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_single_tokens_and_one_pass_use_the_same_rounded_weights(model, precision, batch):
    stream, ids = TriCoreStream(model, quantize=precision), random_ids(batch, 12)
    first = feed_singly(stream, ids[:, :1])
    with no_plain_calls():
        logits = torch.cat([first, feed_singly(stream, ids[:, 1:])], 1)
    assert_close(logits, stream.model(ids).logits)
    exact = model(ids).logits
    assert 0 < (logits - exact).norm() / exact.norm() < {"int8": 0.03, "int4": 0.3}[precision]


def test_the_gates_stay_in_fp32_and_the_original_as_it_was(model):
    before, copy = weights_digest(model.bfloat16()), quantized(model, "int4")
    kinds = {name.rpartition(".")[2]: x.packed.dtype for name, x in copy.named_modules() if hasattr(x, "packed")}
    assert kinds == dict.fromkeys(["surprise_proj", "address_proj", "out_proj", "up"], torch.uint8) | {
        "lm_head": torch.int8
    }
    assert {x.dtype for x in copy.parameters()} == {torch.float32}
    assert type(copy.model.layers[0].write_gate.up) is torch.nn.Linear
    assert (weights_digest(model), model.dtype) == (before, torch.bfloat16)


def test_states_move_between_a_model_and_its_copy_but_no_further(model, tmp_path):
    stream = TriCoreStream(model)
    stream.feed(random_ids(1, 5))
    rounded = TriCoreStream(model, stream.cache, quantize="int8")
    rounded.feed(random_ids(1, 5))
    rounded.save(tmp_path / "state")
    assert_equal(TriCoreStream.load(model, tmp_path / "state", quantize="int8").logits, rounded.logits)
    assert TriCoreStream.load(model, tmp_path / "state").cache.seen_tokens == 10
    model.model.norm.bias.data += 1
    with pytest.raises(ValueError, match="other weights"):
        TriCoreStream.load(model, tmp_path / "state", quantize="int8")


def test_what_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="int8 or int4"):
        TriCoreStream(model, quantize="int2")
    with pytest.raises(ValueError, match="already quantised"):
        quantized(quantized(model, "int8"), "int4")
    with pytest.raises(ValueError, match="cannot be saved"):
        quantized(model, "int8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Merge the adapters"):
        quantized(get_peft_model(model, LoraConfig(target_modules=["out_proj"])), "int8")
