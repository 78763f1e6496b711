"""Which recipe a command means, and what is refused."""

import json
import os
import subprocess
import sys
from dataclasses import fields

import pytest
import torch

from tests.train.conftest import TINY
from tests.train.test_commands import parsed
from tricore_hf import TriCoreConfig, __version__
from tricore_hf.cli import COMMANDS
from tricore_hf.settings_tricore import TriCoreSettings
from tricore_hf.train.loop import Training
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.models import build_config
from tricore_hf.train.presets import load_recipe, options_of
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.recipe_files import SHIPPED_RECIPES
from tricore_hf.train.record import read_record
from tricore_hf.train.sources.tasks import longest_row

PARITY = """
from dataclasses import dataclass
from tricore_hf.data.tasks.task import Task

@dataclass(frozen=True)
class Parity(Task):
    bits: int = 3

    def generate(self, draws):
        ids = draws.below(2, self.bits)
        return {"input_ids": ids, "targets": ids.cumsum(1) % 2}

    def token_names(self):
        return ["0", "1"]
"""


def config_of(recipe):
    return build_config(recipe.model, 8, vocab_size=257).to_dict()


def test_plain_text_trains_the_model_of_the_text_recipe():
    plain, shipped = parsed("--text", "a.txt"), load_recipe("text_cpu", text="a.txt")
    assert plain == Recipe(text="a.txt")
    assert config_of(plain) == config_of(shipped)
    assert (plain.optimizer, plain.learning_rate) == (shipped.optimizer, shipped.learning_rate)


@pytest.mark.parametrize(("heads", "decays"), [(1, [4.5]), (2, [0, 4.5]), (4, [0, 1, 2.5, 4.5])])
def test_the_heads_decays_follow_their_number(heads, decays):
    assert config_of(parsed("--text", "a.txt", "--model.num_heads", heads))["fast_decay_init"] == decays


def test_every_shared_setting_reaches_the_config():
    special = {"dropout": 0.5, "write_threshold": 0.5, "layer_decay_init": [2], "fixed_decay_layers": [0]}
    for setting in fields(TriCoreSettings):
        value = not setting.default if isinstance(setting.default, bool) else special.get(setting.name, 8)
        config = build_config(ModelRecipe(**{setting.name: value}), 8, vocab_size=9)
        assert getattr(config, setting.name) == value
        assert getattr(TriCoreConfig(), setting.name) == setting.default


@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_a_shipped_recipe_is_found_by_name_and_rebuilt_from_its_options(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = [] if "track:" in SHIPPED_RECIPES[name].read_text() else ["--text", "a.txt"]
    text = ["--examples", "a.jsonl", "--background", "a.txt"] if name == "babilong" else text
    recipe = parsed("--config", name, *text)
    assert recipe == parsed("--config", SHIPPED_RECIPES[name], *text)
    words = [f"--{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in options_of(recipe).items()]
    assert parsed(*words) == recipe


def test_the_command_line_overrides_a_file_wherever_it_stands():
    assert parsed("--steps", 7, "--config", "mutation").steps == 7
    assert parsed("--config", "mqar_long", "--task.pairs", 200).task == {"tokens": 1024, "pairs": 200}
    assert parsed("--config", "text_cpu", "--text", "a", "--minutes", 2).minutes == 2


def test_a_recipe_file_serves_another_architecture():
    recipe = parsed("--config", "text_cpu", "--text", "a", "--model.architecture", "mamba2")
    assert (recipe.model.architecture, recipe.model.num_hidden_layers, recipe.context) == ("mamba2", 4, 64)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model.mlp_ratio 3", "mlp_ratio is not a setting of tricore"),
        ("--model.mlp_ratio 4", "mlp_ratio is not a setting of tricore"),
        ("--model.architecture gpt2 --model.lookback", "lookback is not a setting of gpt2"),
        ("--model.architecture gpt2 --model.head_dim 8", "head_dim is not a setting of gpt2"),
        ("--model.architecture mamba2 --model.mlp_ratio 2", "mlp_ratio is not a setting of mamba2"),
        ("--model.architecture gpt2 --model.settings.n_iner 8", "n_iner is not a field of GPT2Config"),
        ("--model.architecture gtp2", "no architecture 'gtp2'"),
        ("--model.architecture t5", "no baseline"),
        ("--model.architecture bert", "would see what it predicts"),
        ("--steps 3 --minutes 1", "not both"),
        ("--decay_fraction 0.5", "goes with --schedule hold"),
        ("--curriculum_fraction 0.9", "goes with --curriculum"),
        ("--device gpu", "not a device"),
        ("--device cuda:9", "is not here"),
        ("--config text_cpo", "No such recipe file.*text_cpu"),
        *[
            (f"--{name} {10**12}", f"{name.split('.')[-1]} must be")
            for name in ("evaluations", "model.num_hidden_layers", "model.hidden_size", "model.num_heads")
        ],
    ],
)
def test_options_that_cannot_hold_are_refused_before_anything_is_written(tricore, text_file, run, options, cause):
    with pytest.raises(SystemExit, match=cause):
        tricore("train", "--text", text_file, "--output_dir", run, *options.split())
    assert not run.exists()


def test_a_setting_of_another_architecture_is_refused_in_a_file_and_in_python(tmp_path):
    (tmp_path / "r.yaml").write_text("track: infix\nmodel: {architecture: gpt2, lookback: true}\n")
    with pytest.raises(ValueError, match="not a setting of gpt2"):
        parsed("--config", tmp_path / "r.yaml")
    with pytest.raises(ValueError, match="not a setting of tricore"):
        Recipe.for_track("infix").changed({"mlp_ratio": 2.0})


def test_resuming_takes_what_is_not_given_from_the_stored_recipe(tricore, stopped, run):
    tricore("train", "--output_dir", run, "--resume")
    record = read_record(run)
    assert (record["steps"], record["recipe"]["model"]["hidden_size"]) == (12, 32)


@pytest.mark.parametrize("order", [("bf16", None), (None, "bf16")])
def test_each_run_in_a_process_has_its_own_precision(order):
    recipe = Recipe.for_track("infix").changed({"hidden_size": 16}, batch_size=2, cuda_graph=False)
    trainings, seen = [Training(recipe.changed(mixed_precision=x)) for x in order], []
    for training in trainings:
        training.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
        training.step(0)
        assert seen[-1] == {"bf16": torch.bfloat16, "no": torch.float32}[training.recipe.mixed_precision]
    assert [x.recipe.mixed_precision for x in trainings] == [x or "no" for x in order]


def test_the_record_says_that_a_cpu_ran_fp16_as_fp32(train, run):
    train("--mixed_precision=fp16", "--device=cpu")
    assert read_record(run)["recipe"]["mixed_precision"] == "no"


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, ("bf16", "bfloat16")), (False, ("no", "float32"))])
def test_precision_follows_the_device(tricore, text_file, run, monkeypatch, has_bf16, expected):
    for module in ("hardware", "step"):
        monkeypatch.setattr(f"tricore_hf.train.{module}.has_fast_bf16", lambda _: has_bf16)
    tricore("train", "--text", text_file, "--output_dir", run, "--steps=1", "--model.num_hidden_layers=1")
    record = read_record(run)
    assert (record["recipe"]["mixed_precision"], record["muon_precision"]) == expected


def test_apples_gpu_is_used_only_when_asked_for(monkeypatch):
    """With a stand-in for the device."""
    from tricore_hf.devices import pick_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert (pick_device().type, pick_device("mps").type) == ("cpu", "mps")


@pytest.mark.parametrize("steps", [1, 12])
def test_a_run_that_diverges_says_so(train, run, steps):
    with pytest.raises(SystemExit, match=r"diverged.*lower --learning_rate"):
        train("--learning_rate=30", f"--steps={steps}")
    assert not (run / "run.json").exists()


def test_a_users_task_is_learned_scored_and_prompted(tricore, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "parity", raising=False)
    (tmp_path / "parity.py").write_text(PARITY)
    tricore("train", "--track", "parity:Parity", "--task.bits=4", "--steps=120", "--output_dir=run")
    assert read_record("run")["metrics"]["accuracy"] == 1
    assert read_record("run")["metrics"]["floor"] == pytest.approx(0.5, abs=0.03)
    assert "100.00%" in tricore("evaluate", "run")
    assert tricore("generate", "run", "--prompt", "1 0 1 1") == "1 0 1 1 1\n"
    with pytest.raises(SystemExit, match="Cannot import the task parity:Nothing"):
        tricore("train", "--track", "parity:Nothing", "--output_dir=other")


def test_a_users_task_that_was_edited_is_other_data(tricore, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(code, folder):
        monkeypatch.delitem(sys.modules, "parity", raising=False)
        (tmp_path / "parity.py").write_text(code)
        tricore("train", "--track=parity:Parity", "--steps=1", "--output_dir", folder, "--resume")

    edited = PARITY.replace("ids.cumsum(1) % 2", "1 - ids")
    train(PARITY, "first")
    train(PARITY + "# a comment", "first")
    with pytest.raises(SystemExit, match="data has changed"):
        train(edited, "first")
    train(edited, "second")
    assert "NOT COMPARABLE" in tricore("compare", "first", "second")


@pytest.fixture
def users_task(tmp_path, monkeypatch):
    """Makes the recipe of the parity task, with one piece of its code replaced."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "parity", raising=False)

    def recipe(old, new):
        (tmp_path / "parity.py").write_text(PARITY.replace(old, new))
        return Recipe.for_track("parity:Parity")

    return recipe


def test_a_parameter_named_length_is_not_taken_for_the_samples_length(users_task):
    recipe = users_task("bits: int = 3", "bits: int = 3\n    length: int = 1")
    assert longest_row(recipe) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bits", "sample", "Task uses the name sample"),
        ('"targets"', '"labels"', "tensors input_ids and targets"),
        ("% 2", "% 2.0", "int64"),
        ("ids.cumsum(1)", "ids.sum(1)", r"gave \[64, 3\] and \[64\]"),
        ("ids.cumsum(1) % 2", "ids.masked_fill(ids == 0, -100)", "same number of targets"),
        ("ids.cumsum(1) % 2", "ids * 0 - 100", "at least one"),
        (" % 2", "", "generates the id 2"),
    ],
)
def test_a_mistake_in_a_users_task_is_named_before_training(users_task, old, new, message):
    with pytest.raises(ValueError, match=message):
        users_task(old, new).tasks()


def test_a_task_is_never_imported_from_a_runs_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    for name in ("run/theirs.py", "run/run.json"):
        (tmp_path / name).write_text("raise SystemError")
    for folder, track in ((tmp_path, "run.theirs:Task"), (tmp_path / "run", "theirs:Task")):
        monkeypatch.chdir(folder)
        with pytest.raises(ValueError, match="Cannot import"):
            Recipe.for_track(track)


def test_any_transformers_model_is_a_baseline(tricore, train, text_file, run, tmp_path):
    train("--model.architecture=llama", "--model.settings.num_key_value_heads=1")
    config = json.loads((run / "config.json").read_text())
    assert (config["model_type"], config["hidden_size"], config["num_key_value_heads"]) == ("llama", 32, 1)
    again = ["train", "--text", text_file, "--steps=1", "--model.architecture", run / "config.json"]
    tricore(*again, "--output_dir", tmp_path / "again")
    assert read_record(tmp_path / "again")["parameters"] == read_record(run)["parameters"]
    with pytest.raises(SystemExit, match="hidden_size is not a setting"):
        tricore(*again, "--output_dir", tmp_path / "third", *TINY)


@pytest.mark.parametrize("arguments", ["--version", "train --stepz 3", *(f"{name} --help" for name in COMMANDS)])
def test_help_and_mistakes_need_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tricore_hf", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    expected = {"--version": __version__, "train --stepz 3": "--stepz"}.get(arguments, "usage:")
    assert expected in result.stdout + result.stderr
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "jsonargparse" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_a_closed_pipe_ends_a_command_quietly(mutation_run):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tricore_hf", "generate", mutation_run, "--prompt", "LET a1 ="]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
