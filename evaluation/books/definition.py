"""Short runs of the books recipe, at several sizes, for one pass over a quarter of the works."""

from pathlib import Path

from evaluation.comparison import Arm, Study
from training.books import books_recipe

# Layers, width and heads. The last fills the 16 MB that the checkpoint may take.
SHAPES = [(4, 128, 2), (6, 192, 3), (8, 256, 4)]


def arms(text: str) -> dict[str, Arm]:
    base = books_recipe(Path(text)).changed(steps=300, learning_rate=0.005, warmup_fraction=0.05, evaluations=0)
    found = {}
    for layers, width, heads in SHAPES:
        model = {"hidden_size": width, "num_hidden_layers": layers, "num_heads": heads}
        found[f"{layers}x{width}"] = Arm(f"{layers} × {width}", base.changed(model))
    return found


STUDY = Study("books", arms)
