"""Short runs of the books recipe, at several sizes and learning rates."""

from pathlib import Path

from evaluation.comparison import Arm, Study
from training.books import books_recipe

# Width, layers, heads and token ids. The first five fill the 16 MB that the checkpoint may take.
SHAPES = [
    (256, 8, 4, 4096),
    (192, 14, 3, 4096),
    (320, 5, 5, 4096),
    (256, 6, 4, 8192),
    (256, 8, 8, 4096),
    (192, 6, 3, 4096),
    (128, 4, 2, 4096),
]
RATES = (0.004, 0.002, 0.008)  # every shape runs at the first, and the first shape at all


def arms(text: str) -> dict[str, Arm]:
    base = books_recipe(Path(text)).changed(steps=600, batch_size=32, warmup_fraction=0.05, evaluations=0)
    found = {}
    for (width, layers, heads, ids), rate in [(x, RATES[0]) for x in SHAPES] + [(SHAPES[0], x) for x in RATES[1:]]:
        model = {"hidden_size": width, "num_hidden_layers": layers, "num_heads": heads}
        recipe = base.changed(model, train_tokenizer=ids, learning_rate=rate)
        found[f"{layers}x{width}x{heads}:{rate}"] = Arm(f"{layers} × {width}", recipe)
    return found


STUDY = Study("books", arms)
