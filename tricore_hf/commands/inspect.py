"""Draw a model's gates on one input."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tricore_hf.block_tricore import Gates

TOKENS_PER_LINE = 60
MAX_TOKENS = 600
_VISIBLE = str.maketrans({"\n": "↵", " ": "␣", "\t": "→"})


def draw_gates(words: list[str], gates: "Gates", title: str) -> "Figure":
    """One column per token, wrapped into lines; one row per head or read."""
    import numpy as np
    from matplotlib.figure import Figure

    bands = {
        "surprise": (gates.surprise[0, :, None], [""]),
        "write gate": (gates.write[0], [f"head {i + 1}" for i in range(gates.write.shape[-1])]),
        "trace gate": (gates.trace[0], [f"head {i + 1}" for i in range(gates.trace.shape[-1])]),
        "hop weight": (gates.hop_weights[0], [f"hop {i + 1}" for i in range(gates.hop_weights.shape[-1])]),
    }
    rows, names = [], []
    for band, (values, labels) in bands.items():
        rows += [*values.T.float().cpu().numpy(), np.full(len(words), np.nan)]
        names += [*(f"{band}, {label}" if label else band for label in labels), ""]
    table, names = np.array(rows[:-1]), names[:-1]

    lines, width = range(0, len(words), TOKENS_PER_LINE), min(len(words), TOKENS_PER_LINE)
    figure = Figure((3 + 0.19 * max(width, 20), 0.5 + len(lines) * (0.7 + 0.16 * len(names))), layout="constrained")
    for axes, start in zip(figure.subplots(len(lines), squeeze=False)[:, 0], lines, strict=True):
        span = slice(start, start + TOKENS_PER_LINE)
        image = axes.imshow(table[:, span], vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set_xticks(range(len(words[span])), words[span], fontsize=9)
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set(xlim=(-0.5, width - 0.5), frame_on=False)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        for label in axes.get_xticklabels():
            label.set_rotation(90 if len(label.get_text()) > 2 else 0)
    figure.colorbar(image, ax=figure.axes, aspect=30)
    figure.suptitle(title)
    return figure


def run(
    checkpoint: str,
    *,
    prompt: str | None = None,
    output: str = "gates.png",
    layer: int = 0,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Draw one input token by token: the surprise, the write and trace gates and the hop weights.

    Args:
        checkpoint: A run's folder or a Hub repository.
        prompt: The input, of which the last 600 tokens are drawn. By default a test sample of the run's track.
        output: The picture to write; its ending picks the format.
        layer: The layer to draw, from 0.
        overwrite: Whether to replace a file that this command did not write.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    import matplotlib
    import torch

    from tricore_hf.data.tasks.tracks import get_task
    from tricore_hf.loading import load_model, locate
    from tricore_hf.prompts import encode_prompt
    from tricore_hf.streaming import TriCoreStream
    from tricore_hf.train.files import check_output, output_file
    from tricore_hf.train.recipe import Recipe
    from tricore_hf.train.record import read_record

    output = output if Path(output).suffix else f"{output}.png"
    check_output(output, "inspect", overwrite)
    model, tokenizer = load_model(checkpoint, device)
    if model.config.model_type != "tricore":
        raise ValueError(f"Only TriCore has gates, and this is a {model.config.model_type} model.")
    if not 0 <= layer < model.config.num_hidden_layers:
        raise ValueError(f"--layer must be from 0 to {model.config.num_hidden_layers - 1}, got {layer}.")
    if prompt is None:
        recipe = Recipe.from_dict(read_record(locate(checkpoint))["recipe"])
        if not recipe.is_task:
            raise ValueError("A text model needs a --prompt to draw.")
        ids = get_task(str(recipe.track), recipe.task).held_out("test")["input_ids"][:1]
    else:
        ids = encode_prompt(tokenizer, prompt)
    stream, title, length = TriCoreStream(model), f"{checkpoint}, layer {layer}", ids.shape[1]
    if length > MAX_TOKENS:
        stream.feed(ids[:, :-MAX_TOKENS])
        ids, title = ids[:, -MAX_TOKENS:], f"{title}, the last {MAX_TOKENS} of {length:,} tokens"
    with torch.no_grad():
        gates = model.base_model(ids.to(model.device), past_key_values=stream.cache, output_gates=True).gates[layer]
    words = [tokenizer.decode([token]).translate(_VISIBLE) for token in ids[0].tolist()]
    with matplotlib.rc_context({"text.parse_math": False}), output_file(output, "inspect", overwrite) as path:
        draw_gates(words, gates, title).savefig(path, dpi=110)
    print(f"Wrote {output}.")
