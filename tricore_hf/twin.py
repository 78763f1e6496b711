"""Trains a run's twin: a GPT-2 with the same data, tokenizer, depth, width and steps, and about as many parameters."""

import math
import os
from dataclasses import replace
from pathlib import Path

from tricore_hf.comparison import Run
from tricore_hf.run_files import CHECKPOINT_NAME, RECORD_NAME, notify
from tricore_hf.train.interrupts import Interrupted
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.models import count_parameters
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.record import steps_taken
from tricore_hf.train.run import stored_recipe, train
from tricore_hf.train.sources import load_source

_MLP_MULTIPLE = 8  # of its width, or its matrix products would be slower than they need be
_SAME_SIZE = 0.05


def twin_recipe(run: Run) -> Recipe:
    """The run's recipe with a GPT-2, whose MLP is as wide as brings its parameters nearest to the run's."""
    recipe, ours = run.recipe, run.recipe.model
    if ours.architecture == "gpt2":
        raise ValueError(f"{run.name} is a GPT-2 already. Name the run that needs a --twin first.")
    if recipe.init_from is not None:
        raise ValueError(f"{run.name} was fine-tuned, so a GPT-2 from scratch would be no twin. Leave out --twin.")
    if recipe.carry_windows > 1:
        raise ValueError(f"{run.name} carried its state between windows, and a GPT-2 has none. Leave out --twin.")
    if recipe.tokenizer and os.path.isabs(recipe.tokenizer) and not os.path.exists(recipe.tokenizer):
        recipe = replace(recipe, tokenizer=str(run.folder))  # which holds a copy
    source = load_source(recipe)
    if source.fingerprint != run.record["data_fingerprint"]:
        raise ValueError(f"The data of {run.name} has changed since it was trained, so its twin would read other data.")
    model = ModelRecipe(
        architecture="gpt2",
        hidden_size=ours.hidden_size,
        num_hidden_layers=ours.num_hidden_layers,
        num_heads=math.gcd(ours.hidden_size, ours.num_heads),  # GPT-2's heads must divide its width
        tie_word_embeddings=ours.tie_word_embeddings,
        dropout=ours.dropout,
    )
    one, two = (count_parameters(replace(model, mlp_ratio=x), source.longest_row, source.vocab_size) for x in (1, 2))
    width = ours.hidden_size * (1 + (run.record["parameters"] - one) / (two - one))
    ratio = max(1.0, _MLP_MULTIPLE * round(width / _MLP_MULTIPLE) / ours.hidden_size)
    length = {"steps": steps_taken(run.record), "minutes": None, "max_epochs": None, "piece_length": None}
    return replace(recipe, model=replace(model, mlp_ratio=ratio), cuda_graph=None, **length)  # type: ignore[arg-type]


def train_twin(run: Run, device: str | None = None) -> str:
    """Train, resume or just find the twin, and name its folder. It never replaces anything."""
    name = os.path.normpath(run.name)
    folder = f"{run.folder if Path(name).name in ('', '..') else name}-twin"
    recipe, options = twin_recipe(run), RunOptions(folder, resume=True, device=device)
    path = Path(folder).expanduser()
    try:
        if any((path / x).exists() for x in (RECORD_NAME, CHECKPOINT_NAME)):
            recipe.check_continues(stored_recipe(options) or recipe)  # or a longer recipe would extend that run
        elif path.exists() and any(not x.name.startswith(".") for x in path.iterdir()):
            raise ValueError("It has other files.")
    except ValueError as error:
        raise FileExistsError(f"{folder} is not the twin of {run.name}. Move it away. ({error})") from error
    try:
        train(recipe, options, say=notify)
    except Interrupted as stop:
        stop.args = (f"Stopped, and saved the twin in {folder}. To go on, run the same command again.",)
        raise
    return folder


def twin_notes(run: Run, twin: Run) -> list[str]:
    """How the twin may be a weaker GPT-2 than there could be."""
    notes = [
        f"The twin's learning rate is not tuned: it is the {run.recipe.learning_rate:g} of {run.name}. GPT-2 may do "
        f"better with another. {Path(twin.name, 'README.md')} has the command to vary."
    ]
    if abs((size := twin.record["parameters"] / run.record["parameters"]) - 1) > _SAME_SIZE:
        notes.append(f"The twin has {size:.2f} times the parameters, which is the nearest at this width and depth.")
    if not run.recipe.is_text and twin.recipe.model.num_hidden_layers == 1:
        notes.append("The twin has one layer, and attention needs two to look anything up. Try a deeper GPT-2 too.")
    return notes
