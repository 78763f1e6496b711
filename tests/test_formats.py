"""Files of every format version keep loading and keep their meaning, and damaged ones are refused.

The fixtures are never regenerated: a change that breaks these tests needs a new format version. Each holds a model with
random weights, its state after the first `READ` ids, and its logits for all the ids, computed in fp64. Its
`run` folder holds a training checkpoint after two of four steps on `TEXT`, and the weights that the run ended with.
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

from tests.train.conftest import TEXT
from tests.train.example_rows import write_rows
from tricore_hf import TriCoreCache, TriCoreStream
from tricore_hf.cli import main
from tricore_hf.configuration_tricore import FORMAT_VERSION
from tricore_hf.train.loop import Training

FIXTURES = [Path(__file__).parent / "fixtures" / f"format_v{n}" for n in range(1, FORMAT_VERSION + 1)]
FIXTURE = FIXTURES[0]
RUNS = [*(x / "run" for x in FIXTURES), FIXTURES[2] / "run_on_examples"]
READ = 7
STATE_V2 = Path(__file__).parent / "fixtures" / "state_v2.safetensors"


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
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda x: x.name)
def test_the_checkpoint_and_the_state_give_the_stored_logits(fixture):
    model, report = AutoModelForCausalLM.from_pretrained(fixture, output_loading_info=True)
    assert not any(report.values())
    stored = load_file(fixture / "expected.safetensors")
    ids, logits = stored["input_ids"], stored["logits"]
    torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=1e-4)

    cache = TriCoreCache.load(fixture / "state.safetensors")
    continued = model(ids[:, READ:], past_key_values=cache.detach()).logits
    torch.testing.assert_close(continued, logits[:, READ:], atol=1e-4, rtol=1e-4)
    # generate also compares the state's checksum with the ids.
    generated = model.generate(ids, past_key_values=cache, max_new_tokens=1)
    assert generated[:, -1].tolist() == logits[:, -1].argmax(-1).tolist()


@torch.no_grad()
def test_a_state_of_version_2_keeps_its_rows_and_knows_its_weights():
    """The model of format_v2 read a pad, `READ` - 1 ids and a pad in row 0, and a pad and `READ` ids in row 1."""
    model, stored = AutoModelForCausalLM.from_pretrained(FIXTURES[1]), load_file(FIXTURES[1] / "expected.safetensors")
    ids, logits = stored["input_ids"], stored["logits"]
    cache = TriCoreCache.load(STATE_V2)
    assert (cache.seen_tokens, cache.token_counts.tolist()) == (READ + 1, [READ - 1, READ])
    # Row 0 goes on after its filler, and row 1 after a pad.
    unread, mask = torch.stack([ids[0, READ - 2 : READ], ids[1, READ - 1 : READ + 1]]), torch.tensor([[1, 1], [0, 1]])
    unread[0, 0] = cache.filler[0]
    expected = torch.stack([logits[0, READ - 2 : READ], logits[1, READ - 1 : READ + 1]])
    torch.testing.assert_close(model(unread, mask, past_key_values=cache).logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(cache.checksum[1], model(ids[:, : READ + 1]).past_key_values.checksum[1])
    stream = TriCoreStream.load(model, STATE_V2)
    assert stream.notes == {"lines": 3}
    torch.testing.assert_close(stream.logits, expected[:, 0], atol=1e-4, rtol=1e-4)
    model.model.norm.bias += 1
    with pytest.raises(ValueError, match="other weights"):
        model(unread, past_key_values=TriCoreCache.load(STATE_V2))


@pytest.mark.parametrize("stored", RUNS, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_stopped_run_goes_on_to_the_stored_weights(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    Path("background.txt").write_text(2 * TEXT, encoding="utf-8")
    write_rows(Path("rows.jsonl"), [{"prompt": "Go on. " * i + "\nHow far?", "completion": i} for i in range(20)])
    Path("run").mkdir()
    shutil.copy(stored / "checkpoint.safetensors", "run")
    steps, take_step = [], Training.step
    monkeypatch.setattr(Training, "step", lambda training, index: steps.append(index) or take_step(training, index))
    main(["train", "--config", str(stored / "recipe.yaml"), "--resume"])
    assert steps == [2, 3]
    expected = load_file(stored / "final.safetensors")
    torch.testing.assert_close(load_file("run/model.safetensors"), expected, atol=1e-4, rtol=1e-4)


def test_an_older_checkpoint_is_saved_in_the_newest_format(tmp_path):
    AutoModelForCausalLM.from_pretrained(FIXTURE, lookback=True).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == FORMAT_VERSION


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
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with safe_open(FIXTURE / "state.safetensors", "pt") as file:
        metadata = file.metadata() | {"format_version": "99"}
    save_file(load_file(FIXTURE / "state.safetensors"), folder / "state.safetensors", metadata)
    cause = "format version 99.*Upgrade tricore_hf"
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
