"""Files of format version 1 keep loading and keep their meaning, and damaged ones are refused.

The fixture is never regenerated: a change that breaks these tests needs a new format version. It holds a model with
random weights, its state after the first `READ` ids, and its logits for all the ids, computed in fp64.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tricore_hf import TriCoreCache
from tricore_hf.cli import main

FIXTURE = Path(__file__).parent / "fixtures" / "format_v1"
READ = 7


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoint")


def assert_generate_refuses(folder, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["generate", str(folder), "--prompt", "a"])


def truncate(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])


@torch.no_grad()
def test_the_checkpoint_and_the_state_give_the_stored_logits():
    model, report = AutoModelForCausalLM.from_pretrained(FIXTURE, output_loading_info=True)
    assert not any(report.values())
    stored = load_file(FIXTURE / "expected.safetensors")
    ids, logits = stored["input_ids"], stored["logits"]
    torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=1e-4)

    cache = TriCoreCache.load(FIXTURE / "state.safetensors")
    continued = model(ids[:, READ:], past_key_values=cache.detach()).logits
    torch.testing.assert_close(continued, logits[:, READ:], atol=1e-4, rtol=1e-4)
    # generate also compares the state's checksum with the ids.
    generated = model.generate(ids, past_key_values=cache, max_new_tokens=1)
    assert generated[:, -1].tolist() == logits[:, -1].argmax(-1).tolist()


@pytest.mark.parametrize("share", [0, 0.1, 0.999])
def test_truncated_files_are_refused(folder, share):
    truncate(folder / "model.safetensors", share)
    truncate(folder / "state.safetensors", share)
    assert_generate_refuses(folder, "weights in .*checkpoint are truncated or damaged")
    with pytest.raises(SafetensorError):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"state\.safetensors is truncated or damaged"):
        TriCoreCache.load(folder / "state.safetensors")


def test_a_missing_tensor_is_not_replaced_by_a_random_one(folder):
    weights = load_file(FIXTURE / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    assert_generate_refuses(folder, r"lack lm_head\.weight")


def test_a_newer_format_is_refused(folder):
    config = json.loads((FIXTURE / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with safe_open(FIXTURE / "state.safetensors", "pt") as file:
        metadata = file.metadata() | {"format_version": "2"}
    save_file(load_file(FIXTURE / "state.safetensors"), folder / "state.safetensors", metadata)
    cause = "format version 2.*Upgrade tricore_hf"
    assert_generate_refuses(folder, cause)
    with pytest.raises(ValueError, match=cause):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match=cause):
        TriCoreCache.load(folder / "state.safetensors")


def test_pickled_code_is_never_run(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Touches(folder / "ran")}, folder / "pytorch_model.bin")
    assert_generate_refuses(folder, "Pickled weights, such as pytorch_model.bin, are never read")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="damaged"):
        TriCoreCache.load(folder / "pytorch_model.bin")
    assert not (folder / "ran").exists()
