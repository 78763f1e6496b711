import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tricore_hf
from tests.model.helpers import (
    FLAGS,
    NEEDS_NO_IDS,
    TEXT_BLOCK,
    assert_same_output,
    make_model,
    random_ids,
    skip_if_unsupported,
)
from tricore_hf import TriCoreConfig, TriCoreForCausalLM, TriCoreModel


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_saving_and_loading_is_exact(device, dtype, tmp_path):
    skip_if_unsupported(device, dtype)
    model, ids = make_model(device, dtype, num_hidden_layers=1, head_dim=16), random_ids(1, 4, device)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert loaded.dtype == dtype
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert_same_output(loaded, model, ids)


@pytest.mark.parametrize(
    "settings",
    [
        NEEDS_NO_IDS,
        TEXT_BLOCK,
        {"use_token_gate_table": False},
        {"max_loops": 0},
        {"role_penalty": 8, "zero_init_offsets": False, "fast_decay_init": [2.5, 30]},
        {"write_threshold": 0.5, "write_penalty": 0.1, "layer_decay_init": [None, 2], "fixed_decay_layers": [1]},
        dict.fromkeys(FLAGS, False),
    ],
    ids=str,
)
def test_every_setting_survives(settings, tmp_path):
    model, ids = make_model(**settings), random_ids(2, 20)
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    loaded, report = TriCoreForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert {name: getattr(loaded.config, name) for name in settings} == settings
    assert_same_output(loaded, model, ids)


def test_the_auto_classes_use_the_installed_code(tmp_path):
    model, ids = make_model(), random_ids(1, 6)
    model.save_pretrained(tmp_path)
    backbone = AutoModel.from_pretrained(tmp_path)
    assert type(AutoConfig.from_pretrained(tmp_path)) is TriCoreConfig
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path)) is TriCoreForCausalLM
    assert type(backbone) is TriCoreModel
    assert_same_output(backbone, model.model, ids)


@pytest.mark.parametrize("backbone", [False, True])
def test_what_a_checkpoint_holds(backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    model = make_model().model if backbone else make_model()
    model(random_ids(1, 2))
    model.save_pretrained(tmp_path)
    code = Path(tricore_hf.__file__).parent.glob("*_tricore.py")
    files = {"config.json", "model.safetensors", *(path.name for path in code)}
    assert {path.name for path in tmp_path.iterdir()} - {"generation_config.json"} == files
    text = (tmp_path / "config.json").read_text()
    assert json.loads(text)["format_version"] == 3
    auto_classes = {"AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"}
    assert json.loads(text)["auto_map"].keys() == auto_classes | {"AutoModelForTokenClassification"}
    assert "numba" not in text


def test_roles_given_when_loading_take_effect(tmp_path):
    make_model().save_pretrained(tmp_path)
    loaded = TriCoreForCausalLM.from_pretrained(tmp_path, no_write_token_ids=[7])
    assert loaded(torch.tensor([[0, 7]]), output_gates=True).gates[0].write.any(-1).tolist() == [[True, False]]


def test_a_newer_format_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
