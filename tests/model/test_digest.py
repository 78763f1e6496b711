"""The digest follows the weights' values, and nothing else."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, GPT2Config

from tests.model.helpers import make_model
from tricore_hf.digest_tricore import folder_digest, weights_digest


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_model_and_its_files_agree(tmp_path, tied, shard_size, dtype):
    model = make_model(dtype=dtype, tie_word_embeddings=tied, max_loops=0)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert weights_digest(model) == folder_digest(tmp_path) == weights_digest(loaded)
    assert weights_digest(model.base_model) == weights_digest(AutoModel.from_pretrained(tmp_path))


def test_a_baseline_and_its_files_agree(tmp_path):
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=8))
    model.save_pretrained(tmp_path)
    assert weights_digest(model) == folder_digest(tmp_path)


def test_offloaded_weights_count(tmp_path):
    make_model(dtype=torch.float32).save_pretrained(tmp_path)
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "token_roles", "norm", "layers.1")}
    places |= {"model.layers.0": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert weights_digest(model) == folder_digest(tmp_path)
    assert weights_digest(model.base_model) == weights_digest(AutoModel.from_pretrained(tmp_path))


@torch.no_grad()
def test_any_change_of_the_weights_shows():
    model = make_model(dtype=torch.float32)
    digests = [weights_digest(model), weights_digest(model.base_model), weights_digest(copy.deepcopy(model).bfloat16())]
    for parameter in model.parameters():
        parameter.view(-1)[-1] += 1e-6
        digests.append(weights_digest(model))
    model.model.layers = model.model.layers[::-1]
    digests.append(weights_digest(model))
    digests.append(weights_digest(get_peft_model(model, LoraConfig(target_modules=["out_proj"]))))
    assert len(set(digests)) == len(digests)


def test_damaged_and_missing_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        folder_digest(tmp_path)
    make_model().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated or damaged"):
        folder_digest(tmp_path)
