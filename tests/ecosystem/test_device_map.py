import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.model.helpers import assert_close, assert_equal, make_model, random_ids
from tricore_hf import TriCoreStream

PARTS = ["model.embed_tokens", "model.token_roles", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]


def placing(*devices):
    return dict(zip(PARTS, devices, strict=True))


@torch.no_grad()
@pytest.mark.parametrize(
    "placement",
    [
        {"device_map": "auto"},
        {"device_map": "auto", "max_memory": {"cpu": "16KB"}},
        {"device_map": placing("cpu", "cpu", "cpu", "disk", "cpu", "cpu")},
        {"device_map": placing("disk", "disk", "disk", "disk", "cpu", "disk")},
        {"device_map": placing("disk", "disk", "disk", "cpu", "cpu", "disk"), "offload_buffers": True},
        pytest.param({"device_map": placing(0, 0, 0, "cpu", 0, 0)}, marks=pytest.mark.gpu),
        pytest.param({"device_map": placing("cpu", "cpu", 0, "disk", 0, "cpu")}, marks=pytest.mark.gpu),
    ],
    ids=["auto", "little memory", "one layer on disk", "most on disk", "buffers on disk", "cpu offload", "all three"],
)
def test_a_dispatched_model_computes_the_same(placement, tmp_path):
    model, ids = make_model(), random_ids(2, 12)
    model.save_pretrained(tmp_path)
    placed = AutoModelForCausalLM.from_pretrained(tmp_path, offload_folder=tmp_path / "offload", **placement)
    if placement != {"device_map": "auto"}:
        assert any(x.is_meta for x in placed.parameters())
    expected = model(ids).logits
    prompt = ids.cuda() if torch.cuda.is_available() else ids
    assert_close(placed(prompt).logits, expected)
    for beams in (1, 2):
        settings = {"max_new_tokens": 5, "num_beams": beams}
        assert_equal(placed.generate(prompt, **settings), model.generate(ids, **settings))
    stream = TriCoreStream(placed, compile=placed.model.layers[1].hop.is_meta)
    streamed = [stream.feed(piece) for piece in ids.split([9, 1, 1, 1], 1)]
    assert_close(torch.stack(streamed, 1), expected[:, 8:])
