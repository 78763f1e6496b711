"""`predict` gives what one plain forward gives, for any causal model, without ever holding a long row's logits."""

import pytest
import torch
from accelerate import Accelerator
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tricore_hf.train import scoring
from tricore_hf.train.models import build_config
from tricore_hf.train.recipe import ModelRecipe

VOCABULARY, PIECE = 50, 8
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 16}
OTHERS = {
    "gemma2": ATTENTION | {"final_logit_softcapping": 2.0, "sliding_window": 5},
    "granite": ATTENTION | {"logits_scaling": 4.0},
    "mamba": {},
    "roberta": {"num_attention_heads": 2, "intermediate_size": 16, "is_decoder": True, "pad_token_id": 0},
    "openai-gpt": {"num_attention_heads": 2},
}
TRAINED_HERE = ["tricore", "gpt2", "mamba2", "gated_deltanet"]


def build(kind):
    if kind in OTHERS:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **OTHERS[kind])).eval()
    recipe = ModelRecipe(architecture=kind, hidden_size=16, num_hidden_layers=2, num_heads=2)
    model = AutoModelForCausalLM.from_config(build_config(recipe, 64, vocab_size=VOCABULARY)).eval()
    for weight in model.parameters():  # so that the context matters
        weight.data.normal_(std=0.5)
    return model


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setitem(scoring._LOGITS_PER_CALL, "cpu", PIECE * VOCABULARY)


@torch.no_grad()
@pytest.mark.parametrize("kind", [*TRAINED_HERE, *OTHERS])
def test_pieces_score_as_one_pass_does(kind):
    model, (ids, targets) = build(kind), torch.randint(1, VOCABULARY, (2, 2, 3 * PIECE + 1))
    targets[0, 5:20] = -100
    inputs = {"input_ids": ids}
    if kind == "tricore":
        inputs["position_ids"] = (torch.arange(ids.shape[1]) % 12).expand_as(ids)
    logits, calls = model(**inputs, use_cache=False).logits, []
    model.register_forward_hook(
        lambda _, __, given, output: calls.append((given["input_ids"].numel(), output.logits[..., 0].numel())),
        with_kwargs=True,
    )
    losses, likeliest = scoring.predict(model, None, inputs | {"targets": targets})
    expected = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(likeliest, logits.argmax(-1).masked_fill(targets < 0, -1))
    read, kept = map(max, zip(*calls, strict=True))
    assert kept == PIECE
    assert read == PIECE or kind not in ("tricore", "mamba2", "gemma2", "granite")


def test_short_rows_share_a_call_and_training_goes_on_afterwards():
    model, ids = build("tricore").train(), torch.randint(VOCABULARY, (5, 3))
    losses, _ = scoring.predict(model, Accelerator(cpu=True), {"input_ids": ids, "targets": ids})
    assert model.training
    expected = functional.cross_entropy(model(ids).logits.transpose(1, 2), ids, reduction="none")
    torch.testing.assert_close(losses, expected)
