"""Two real CPU processes, against one process with the same global batch."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.conftest import HAS_GPU
from tests.model.helpers import TEXT_BLOCK
from tests.train.conftest import TEXT
from tests.train.example_rows import uneven_rows, write_rows
from tricore_hf.train.loop import Training
from tricore_hf.train.presets import make_recipe
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record

pytestmark = pytest.mark.skipif(HAS_GPU, reason="compares CPU processes")
ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
BASE = Recipe.for_track("infix").changed(
    {"hidden_size": 32, "num_heads": 2},
    task={"nops": 0, "variables": 3, "queries": 3},
    steps=6,
    batch_size=8,
    evaluations=0,
)
FLAGS = ["enable_surprise_gate", "enable_fast_weight", "enable_adaptive_loop", "enable_delta_rule"]
RECIPES = {
    "default": BASE,
    **{flag: BASE.changed({flag: False}) for flag in FLAGS},
    "text_block": BASE.changed(TEXT_BLOCK | {"max_loops": 0}),
    "accumulating": BASE.changed(gradient_accumulation_steps=2, gradient_checkpointing=True),
    "gpt2": BASE.changed({"architecture": "gpt2"}),
    "curriculum": BASE.changed(curriculum=[{"variables": 2, "queries": 2}]),
    "fsdp": BASE.changed(gradient_accumulation_steps=2),
    "fsdp_gpt2": BASE.changed({"architecture": "gpt2"}),
    "fsdp_no_memory": BASE.changed({"enable_fast_weight": False}),
    "fsdp_text_block": BASE.changed(TEXT_BLOCK | {"tie_word_embeddings": True, "max_loops": 0, "num_hidden_layers": 2}),
}
# Rows with different numbers of targets, of which some are read in pieces, and text whose state is carried.
SMALL = {"hidden_size": 16, "num_heads": 2, "num_hidden_layers": 1}
UNEVEN = {
    "examples": {"model": SMALL | {"write_penalty": 0.1, "fixed_decay_layers": [0]}, "piece_length": 24},
    "fsdp_examples": {"model": SMALL, "piece_length": 24, "gradient_accumulation_steps": 2},
    "gpt2_examples": {"model": SMALL | {"architecture": "gpt2"}},
    "carried": {"model": SMALL, "carry_windows": 3, "gradient_accumulation_steps": 2},
}
MUON = dict.fromkeys(("muon", "fsdp_muon"), BASE.changed(optimizer="muon"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    data = {"examples": str(write_rows(folder / "rows.jsonl", uneven_rows()))}, {"text": str(folder / "text.txt")}
    shared = {"steps": 6, "batch_size": 4, "context": 32, "evaluations": 0, "optimizer": "adamw"}
    return RECIPES | {name: make_recipe(**shared, **data[name == "carried"], **x) for name, x in UNEVEN.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, recipes):
    folder = tmp_path_factory.mktemp("distributed")
    (folder / "recipes.json").write_text(json.dumps({name: asdict(x) for name, x in (recipes | MUON).items()}))
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    script = [f"--master_port={free_port()}", Path(__file__).parent / "scripts" / "two_processes.py", folder]
    subprocess.run([sys.executable, *launcher, *script], env=ENVIRONMENT, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("name", [*RECIPES, *UNEVEN])
def test_two_processes_train_as_one_does(runs, recipes, name):
    record, single = read_record(runs / name), Training(recipes[name])
    losses = torch.stack([single.step(index) for index in range(6)])
    assert record["processes"] == 2
    assert [x["step"] for x in record["history"]] == [2, 6]
    assert [x["loss"] for x in record["history"]] == pytest.approx(
        [x.mean().item() for x in losses.split([2, 4])], rel=1e-5
    )
    assert record["metrics"] == pytest.approx(single.evaluate(final=True), abs=5e-4)

    ids = single.source.batch(9, slice(None), torch.device("cpu"))["input_ids"][:, :64]
    saved = AutoModelForCausalLM.from_pretrained(runs / name)
    torch.testing.assert_close(saved(ids).logits, single.model(ids).logits, rtol=1e-4, atol=1e-4)
    assert "gpt2" in name or "modeling_tricore.py" in record["files"]


@pytest.mark.parametrize("name", MUON)
def test_muon_on_two_processes_moves_the_weights_as_on_one(runs, name):
    """It works in bf16, so the last digits differ. Orthogonalising each shard apart would differ by tens of percent."""
    single = Training(MUON[name])
    weight = single.model.model.layers[0].mlp.up.weight
    start = weight.detach().clone()
    single.run()
    saved = AutoModelForCausalLM.from_pretrained(runs / name).model.layers[0].mlp.up.weight
    assert (saved - weight).norm() < 0.1 * (weight - start).norm()


def test_the_launch_config_for_several_nodes(tmp_path):
    """Two nodes of one process each, both on this machine."""
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=training/accelerate/multi_node.yaml"]
    launch += ["--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    script = ["training/train.py", "--config=training/recipes/mutation.yaml", "--steps=2", "--evaluations=0"]
    nodes = [
        subprocess.Popen(
            [*launch, f"--machine_rank={rank}", *script, f"--output_dir={tmp_path}"], cwd=ROOT, env=ENVIRONMENT
        )
        for rank in range(2)
    ]
    try:
        assert [node.wait(timeout=200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    record = read_record(tmp_path)
    assert (record["processes"], record["recipe"]["mixed_precision"]) == (2, "bf16")
