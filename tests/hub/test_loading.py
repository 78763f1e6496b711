"""A model's name is a run, any Transformers folder, a shipped checkpoint or a Hub name."""

import shutil
import socket

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub.conftest import REPO
from tricore_hf import loading, pretrained
from tricore_hf.digest_tricore import weights_digest
from tricore_hf.loading import load_model
from tricore_hf.train.record import read_record


@pytest.fixture
def shipped(runs, monkeypatch):
    """The track run, as if it came with the package."""
    monkeypatch.setattr(pretrained, "_FOLDER", runs)
    for module in (pretrained, loading):
        monkeypatch.setattr(module, "SHIPPED", ("track",))


def digest(name):
    return weights_digest(load_model(str(name), "cpu")[0])


def test_local_names_need_no_network_and_the_users_folder_wins(runs, run, shipped, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.setenv("HOME", str(run.parent))
    monkeypatch.chdir(run.parent)
    text, track = (read_record(runs / name)["weights_digest"] for name in ("text", "track"))
    assert [digest(f"~/{run.name}"), digest("track")] == [text, track]
    run.rename("track")
    assert digest("track") == text


def test_a_hub_name_loads_and_an_unknown_one_lists_what_is_shipped(run, shipped, tricore):
    tricore("push", run, REPO)
    assert digest(REPO) == digest(run)
    with pytest.raises(OSError, match=r"trak is not a folder, nor a shipped checkpoint \(track\), and the Hub"):
        digest("trak")


@torch.no_grad()
def test_a_peft_adapter_is_merged_into_the_model_that_it_names(run, tmp_path):
    peft, ids = pytest.importorskip("peft"), torch.tensor([[1, 2, 3]])
    base = AutoModelForCausalLM.from_pretrained(run)
    before = base(ids).logits
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    model, tokenizer = load_model(str(tmp_path / "adapter"), "cpu")
    torch.testing.assert_close(model(ids).logits, tuned.eval()(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model(ids).logits, before, atol=1e-3)
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(run).get_vocab()


def test_what_is_no_whole_model_is_refused_with_a_remedy(runs, tmp_path):
    checkpoint = tmp_path / "trainer/checkpoint-5"
    shutil.copytree(runs / "text_gpt2", checkpoint, ignore=shutil.ignore_patterns("tokenizer*", "run.json"))
    causes = {
        checkpoint: "has no tokenizer",
        checkpoint.parent: "holds no model.*such as .*checkpoint-5",
        checkpoint / "model.safetensors": "is a file",
        tmp_path / "typo": "No such folder",
        "": "is empty",
    }
    for name, cause in causes.items():
        with pytest.raises((OSError, ValueError), match=cause):
            digest(name)


@pytest.mark.parametrize("name", ["text", "text_gpt2"])
def test_a_runs_tokenizer_pads_so_that_each_row_generates_as_it_does_alone(runs, name):
    model, tokenizer = load_model(str(runs / name), "cpu")

    def first_logits(*prompts):
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]

    torch.testing.assert_close(first_logits("a", "long one")[0], first_logits("a")[0], atol=1e-4, rtol=0)
