"""Sets finished runs side by side: a table, a plot, and what makes the comparison unfair."""

import itertools
import json
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tricore_hf.loading import locate
from tricore_hf.plotting import panels, styles
from tricore_hf.publishing_tricore import digest_if_any
from tricore_hf.run_files import say_which_model
from tricore_hf.train.card import METRICS, architecture_name
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, read_record, steps_taken
from tricore_hf.train.sources.tasks import TaskSource

_HEADINGS = {"bits_per_byte": "Bits/byte", "loss": "Nats/token", "accuracy": "Accuracy"}
_HEADINGS |= {"exact_match": "Exact match", "buried_exact_match": "In background", "commonest_answer": "Commonest"}
_NEARLY_ALL = 0.99  # text is cut at a token, so tokenizers hold out slightly different bytes


@dataclass(frozen=True)
class Run:
    name: str  # as it was typed
    folder: Path
    record: Record

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.from_dict(self.record["recipe"])

    @cached_property
    def vocabulary(self) -> str:
        """What decides how text is cut into tokens. A pad or a chat template does not."""
        if not (path := self.folder / "tokenizer.json").is_file():
            return self.name
        model = json.loads(path.read_bytes())["model"]
        return json.dumps(model.get("merges", model["vocab"]), sort_keys=True)

    @cached_property
    def tokens(self) -> Sequence[int]:
        """How many it had read after each number of steps."""
        recipe, steps = self.recipe, steps_taken(self.record)
        if recipe.is_text:
            each = recipe.batch_size * recipe.context
            return range(0, (steps + 1) * each, each)
        if recipe.examples:  # its steps differ, and each report has the count so far
            reports = [(0, 0), *((x["step"], x["tokens"]) for x in self.record["history"])]
            return np.interp(range(steps + 1), *zip(*reports, strict=True)).astype(int).tolist()
        source = TaskSource(recipe)
        lengths = {task: task.sample_length for task in source.stages}  # a curriculum's differ
        return [0, *itertools.accumulate(recipe.batch_size * lengths[source.task_at(i)] for i in range(steps))]


def read_run(name: str) -> Run:
    folder = locate(name)
    record = read_record(folder)
    say_which_model(folder)
    return Run(name, Path(os.path.abspath(folder)), record)


def picture_name(output: str) -> str:
    ending, known = Path(output).suffix[1:].lower(), FigureCanvasBase.get_supported_filetypes()
    if ending and ending not in known:
        raise ValueError(f"--output {output} is no kind of picture. End it in .png, .svg or .pdf.")
    return output if ending or Path(output).expanduser().is_dir() else f"{output}.png"


def _in_bytes(runs: Sequence[Run]) -> bool:
    """Whether these are runs on text with different tokens, whose scores per token say nothing about each other."""
    return all(x.recipe.is_text for x in runs) and len({x.vocabulary for x in runs}) > 1


def table(runs: Sequence[Run]) -> str:
    """One row for each run, with its held-out scores."""
    shown = ["bits_per_byte"] if _in_bytes(runs) else list(_HEADINGS)
    shown = [name for name in shown if any(x.record["metrics"].get(name) is not None for x in runs)]
    rows = [["Run", "Model", "Parameters", "Tokens", "Seconds", *(_HEADINGS[name] for name in shown)]]
    for run in runs:
        record, metrics = run.record, run.record["metrics"]
        sizes = [f"{record['parameters']:,}", f"{run.tokens[-1]:,}", f"{record['train_seconds']:,.1f}"]
        scores = ["-" if metrics.get(name) is None else format(metrics[name], METRICS[name][1]) for name in shown]
        rows.append([run.name, architecture_name(record), *sizes, *scores])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(f"{x:{'<' if i < 2 else '>'}{widths[i]}}" for i, x in enumerate(row)) for row in rows)


def _groups(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> dict[Hashable, str]:
    """The names of the runs that share each value."""
    return {value: " and ".join(x.name for x in runs if key(x) == value) for value in map(key, runs)}


def _held_out_tokens(run: Run) -> Hashable:
    recipe, fingerprint = run.recipe, run.record.get("data_fingerprint", "")
    if recipe.is_text:
        return fingerprint, recipe.validation_fraction, recipe.validation_max_tokens
    if recipe.examples:
        return run.record["data"]["held_out_digest"]
    return fingerprint, recipe.tasks()[-1]


def _shared(one: Run, other: Run) -> float:
    """The share of their held-out data that both were scored on, as far as the records show."""
    if _held_out_tokens(one) == _held_out_tokens(other):
        return 1.0
    ours, theirs = one.record.get("data"), other.record.get("data")
    if not (ours and theirs and ours["held_out_digest"] == theirs["held_out_digest"]):
        return 0.0
    firsts, ends = zip(ours["held_out_bytes"], theirs["held_out_bytes"], strict=True)
    return max(0, min(ends) - max(firsts)) / (max(ends) - min(firsts))


def _about_held_out_data(runs: Sequence[Run]) -> Iterator[str]:
    groups = _groups(runs, lambda run: next(x.name for x in runs if _shared(x, run) >= _NEARLY_ALL))
    least = min((_shared(*pair) for pair in itertools.combinations(runs, 2)), default=1.0)
    if len(groups) > 1:
        is_known = all(x.record.get("data") or not x.recipe.text for x in runs)  # version 0.1 identified only tokens
        what = "held-out data" if is_known else "held-out data, or at least different tokens"
        yield f"NOT COMPARABLE: these were scored on different {what}: {'; '.join(groups.values())}."
    if 0 < least < 1:
        yield f"Their held-out parts are of one text, and have at least {math.floor(1000 * least) / 10}% in common."
    if len(groups) > 1 and all(x.recipe.is_text for x in runs):
        yield "To score each on the same text: tricore evaluate RUN --text FILE"


def caveats(runs: Sequence[Run]) -> Iterator[str]:
    """Whatever, apart from the models, may be behind a difference in the table."""
    yield from _about_held_out_data(runs)
    if _in_bytes(runs):
        yield "The tokenizers differ, so scores are in bits a byte, and a token is more text for one run than another."
    of_examples = [x for x in runs if x.recipe.examples]
    if len({x.vocabulary for x in of_examples}) > 1:
        yield "The tokenizers differ, so the exact matches can be compared and the losses for each token cannot."
    if len(_groups(of_examples, lambda x: (x.recipe.background, max(x.recipe.background_stages)))) > 1:
        yield "The backgrounds differ, so only the scores without background can be compared."
    if len(contexts := _groups([x for x in runs if x.recipe.is_text], lambda x: x.recipe.context)) > 1:
        yield f"The contexts differ, and a longer one helps: {'; '.join(f'{n} for {x}' for n, x in contexts.items())}."
    if len(machines := _groups(runs, lambda x: (x.record["hardware"], x.record["processes"]))) > 1:
        yield f"The times are from different hardware: {'; '.join(machines.values())}."
    for run in runs:
        if run.recipe.init_from:
            yield f"{run.name} was fine-tuned. Its tokens and seconds leave out the training of {run.recipe.init_from}."
        if run.record.get("kept_step") is not None and not run.recipe.track:
            yield f"{run.name} kept its best checkpoint, so its held-out score was also used to choose it."
        if run.record.get("weights_digest") not in (None, digest_if_any(run.folder)):
            yield f"The weights in {run.name} have changed since it was trained. Its scores are of the earlier ones."


def plot(runs: Sequence[Run]) -> Figure:
    """The training loss as a line, and each validation as a marker."""
    figure, (by_tokens, by_time) = panels(2, sharey=True)
    in_bytes, highest = _in_bytes(runs), 0.0
    for run, style in zip(runs, styles(x.recipe.model.architecture for x in runs), strict=True):
        history, metrics = run.record["history"], run.record["metrics"]
        # Training batches count no bytes, so their tokens are taken to be as long as the held-out ones.
        scale = metrics["bits_per_byte"] / metrics["loss"] if in_bytes and metrics["loss"] else 1.0
        score = "bits_per_byte" if in_bytes else "loss"
        validated = [x for x in history if x.get("validation", {}).get(score) is not None]
        losses, scores = [scale * x["loss"] for x in history], [x["validation"][score] for x in validated]
        line = style | {"marker": style["marker"] if len(history) == 1 else "", "linewidth": 1}
        for axes, place in ((by_tokens, lambda x, run=run: run.tokens[x["step"]]), (by_time, lambda x: x["seconds"])):
            axes.plot([place(x) for x in history], losses, alpha=0.7, **line)
            axes.plot([place(x) for x in validated], scores, **style | {"linestyle": "", "markersize": 6})
        # The legend would leave out a name that starts with an underscore.
        by_tokens.plot([], [], label=f" {run.name} ({architecture_name(run.record)})", **style)
        highest = max(highest, *losses[len(losses) // 20 :], *scores)
    lowest = by_tokens.dataLim.y0
    if highest > lowest:  # the first few steps would squeeze the rest into a strip
        by_tokens.set_ylim(lowest - 0.05 * (highest - lowest), highest + 0.05 * (highest - lowest))
    by_tokens.set(xlabel="Training tokens", ylabel="Bits a byte" if in_bytes else "Loss in nats a token")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="Training seconds")
    figure.suptitle("Training loss (lines) and validation loss (markers)", fontsize="medium")
    return figure
