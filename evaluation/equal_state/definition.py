"""Each model's shape on each task, and the training that they all get."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from evaluation.comparison import SEEDS, Arm, Study, Sweep
from evaluation.records import Row
from tricore_hf.train.card import ARCHITECTURE_NAMES
from tricore_hf.train.loop import Training
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.tasks import score_samples

# Width, layers, heads and head size (Mamba-2's state size): the largest heads whose matrices fit in TriCore's state.
# Mamba-2's state grows with its width, so it is narrower.
SHAPES = {
    "mqar": {"gated_deltanet": (192, 2, 1, 46), "mamba2": (64, 2, 1, 17), "gated_deltanet:one_layer": (192, 1, 1, 65)},
    "mutation": {"gated_deltanet": (64, 2, 1, 24), "mamba2": (32, 2, 4, 9)},
    "four_hop": {"gated_deltanet": (128, 4, 1, 32), "mamba2": (32, 4, 4, 17)},
}
# The peers learn recall from many short sequences. The track's own batches of 16 long ones suit only TriCore.
_MQAR_TRAINING: dict[str, Any] = {
    "curriculum": [{"tokens": 4 * pairs, "pairs": pairs} for pairs in (4, 4, 8, 16, 32)],
    "curriculum_fraction": 0.8,
    "steps": 1000,
    "batch_size": 256,
    "schedule": "hold",
    "mixed_precision": "bf16",
}
# For a CPU: 6.4M tokens in place of 24M, which is about what the track's own recipe reads.
_REDUCED_MQAR: dict[str, Any] = {
    "curriculum": [{"tokens": 4 * pairs, "pairs": pairs} for pairs in (4, 4, 4, 4, 4, 8, 8, 8, 16, 16, 16, 32)],
    "curriculum_fraction": 0.96,
    "steps": 500,
    "mixed_precision": "no",
}
_EARLIER_TOKENS = 3  # that a convolution of four needs


def peer_state_bytes(model: ModelRecipe) -> tuple[int, int]:
    """Of one sequence in fp32: the recurrent matrices, and the convolutions' inputs."""
    if model.architecture == "mamba2":
        numbers = 2 * model.hidden_size * model.head_size, 2 * (model.hidden_size + model.head_size) * _EARLIER_TOKENS
    else:
        numbers = model.num_heads * model.head_size**2, 3 * model.num_heads * model.head_size * _EARLIER_TOKENS
    return 4 * model.num_hidden_layers * numbers[0], 4 * model.num_hidden_layers * numbers[1]


def train_and_validate(training: Training) -> Row:
    """MQAR's rate is chosen by the benchmark's own mean, on validation samples."""
    row = training.run() | {"validation": training.evaluate(final=False)}
    if shapes := training.recipe.tasks()[-1].scored_shapes().values():
        scores = (score_samples(training.predict, x, x.held_out("validation", 64)) for x in shapes)
        row["validation"]["mean_accuracy"] = fmean(x["accuracy"] for x in scores)
    return row


def arms(track: str, reduced: bool = False) -> dict[str, Arm]:
    ours = Recipe.for_track(track).changed(evaluations=0, mixed_precision="no")
    ours = ours.changed(**_MQAR_TRAINING | (_REDUCED_MQAR if reduced else {})) if track == "mqar" else ours

    def swept(label: str, recipe: Recipe, priority: float = 0) -> Arm:
        return Arm(label, recipe, SEEDS[:3], Sweep(recipe, 3.0, train_and_validate), train_and_validate, priority)

    found = {"tricore": swept("TriCore, with token roles" if ours.model.discover_roles else "TriCore", ours)}
    for name, shape in SHAPES[track].items():
        architecture, _, variant = name.partition(":")
        sizes: Row = dict(zip(("hidden_size", "num_hidden_layers", "num_heads", "head_dim"), shape, strict=True))
        sizes |= {} if architecture == "mamba2" else {"mlp_ratio": 2.0}
        model = ModelRecipe(architecture=architecture, tie_word_embeddings=True, **sizes)
        label = ARCHITECTURE_NAMES[architecture] + (", one layer" if variant else "")
        found[name] = swept(label, replace(ours, model=model), 0.5 if variant else 0)
    if ours.model.discover_roles:
        found["tricore:no_roles"] = swept("TriCore, without roles", ours.changed({"discover_roles": False}), 0.5)
        longer: Row = {"steps": 4 * ours.steps, "curriculum": load_recipe(f"no_roles_{track}").curriculum}
        for name in SHAPES[track]:
            arm = found[name]
            found[f"{name}:long"] = replace(arm, recipe=arm.recipe.changed(**longer), seeds=SEEDS[:1], priority=0.5)
    return found


STUDY = Study("equal_state", arms)
