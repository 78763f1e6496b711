import pytest
import torch

from tests.train.conftest import TINY
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record

ARCHITECTURES = ["tricore", "gpt2", "mamba2", "gated_deltanet"]


def build(text_file, **model):
    small = {"hidden_size": 32, "num_heads": 2, "num_hidden_layers": 2}
    return Training(Recipe(text=str(text_file), context=16).changed(small | model)).model


@pytest.mark.parametrize("architecture", ["mamba2", "gated_deltanet"])
def test_a_recurrent_peer_trains_reloads_and_generates(tricore, text_file, tmp_path, architecture):
    options = [f"--model.architecture={architecture}", "--optimizer=muon", "--learning_rate=2e-2", "--steps=60"]
    tricore("train", "--text", text_file, "--output_dir", tmp_path / "run", *TINY, *options)
    loss = read_record(tmp_path / "run")["metrics"]["loss"]
    assert loss < 0.5
    assert f"{loss:.4f}" in tricore("evaluate", tmp_path / "run")
    written = tricore("generate", tmp_path / "run", "--prompt", "Line 3: the", "--temperature=0", "--max_new_tokens=30")
    assert "quick brown fox" in written


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_dropout_acts_only_in_training_and_no_model_reads_ahead(text_file, architecture):
    model, plain = build(text_file, architecture=architecture, dropout=0.5), build(text_file, architecture=architecture)
    ids = torch.randint(256, (2, 16), device=model.device)

    def logits(model, ids=ids):
        return model(ids, use_cache=False).logits

    assert not torch.equal(logits(model), logits(model))
    torch.testing.assert_close(logits(model.eval()), logits(plain))
    torch.testing.assert_close(logits(model, ids[:, :9]), logits(model)[:, :9], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("architecture", "branches"), [("tricore", 2), ("mamba2", 2), ("gated_deltanet", 4)])
def test_dropout_reaches_the_embeddings_and_every_branch(text_file, monkeypatch, architecture, branches):
    model, shares = build(text_file, architecture=architecture, dropout=0.5), []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, share, training=True: shares.append(share) or x)
    model(torch.ones(1, 4, dtype=torch.long, device=model.device), use_cache=False)
    assert shares == [0.5] * (1 + branches)


def test_gated_deltanet_has_no_attention_and_starts_with_its_papers_time_steps(text_file):
    layers = build(text_file, architecture="gated_deltanet").model.layers
    steps = torch.cat([torch.nn.functional.softplus(layer.linear_attn.dt_bias) for layer in layers])
    assert 0.001 <= steps.min() < steps.max() <= 0.1


def test_gpt2_attends_to_short_rows_in_fp32_while_training_in_bf16_on_a_cpu(text_file, monkeypatch):
    model, ids = build(text_file, architecture="gpt2").cpu(), torch.randint(256, (2, 16))
    expected, attend, seen = model(ids).logits, torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*arguments, **options):
        seen.add((output := attend(*arguments, **options)).dtype)
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids).logits
    assert seen == {torch.float32}
    assert (logits - expected).norm() < 0.02 * expected.norm()
