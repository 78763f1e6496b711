"""Learns from the first half of a BGL log, and ranks the lines of the second half by their bits per byte."""

import tempfile
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from evaluation.command import run_command
from evaluation.logs import baselines, report
from evaluation.records import DOCS, RESULTS, Row, add_rows, provenance
from tricore_hf import TriCoreStream
from tricore_hf.line_scores import LineScorer
from tricore_hf.loading import load_model
from tricore_hf.train.files import file_digest
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import RunOptions
from tricore_hf.train.run import train

# How many of a line's first fields each view drops. The first is the label, and the next five say when and where.
VIEWS = {"whole line": 1, "message": 6}


def detection(scores: Sequence[float], is_alert: Sequence[bool]) -> Row:
    """How well high scores pick out the alerts. Lines with equal scores count as one threshold."""
    values, alerts = np.array(scores), np.array(is_alert)
    flagged = values[None] >= values[alerts][:, None]
    pairs = mannwhitneyu(values[alerts], values[~alerts]).statistic
    return {
        "auroc": float(pairs / alerts.sum() / (~alerts).sum()),
        "average_precision": float((flagged[:, alerts].sum(1) / flagged.sum(1)).mean()),
    }


def tricore_bits(known: list[str], new: list[str], steps: int, seed: int) -> list[float]:
    """As `tricore train --config text_cpu` and `tricore score` give them."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "normal.log")).write_text("".join(known), encoding="utf-8")
        recipe = load_recipe("text_cpu", text=str(text), steps=steps, seed=seed)
        train(recipe, RunOptions(f"{folder}/run", progress=False, device="cpu"))
        model, tokenizer = load_model(f"{folder}/run", "cpu")
        return [line.bits for line in LineScorer(TriCoreStream(model), tokenizer).score(new)]


def main(log: Path, output_dir: Path = Path("runs/logs"), seeds: Sequence[int] = (0, 1, 2), steps: int = 400) -> None:
    """Run the study. Each method's scores replace its earlier ones.

    Args:
        log: BGL/BGL_2k.log of https://github.com/logpai/loghub, or another log with its fields.
        output_dir: The folder for the records and the page. `evaluation/results` updates the project's own.
        seeds: TriCore is trained once with each.
        steps: The length of each training.
    """
    lines = log.read_text(encoding="utf-8").splitlines()
    normal, tested = [x for x in lines[: len(lines) // 2] if x.startswith("- ")], lines[len(lines) // 2 :]
    is_alert = [not x.startswith("- ") for x in tested]
    if not normal or len(set(is_alert)) < 2:
        raise ValueError(f"{log} needs normal lines, which start with '- ', in both halves, and alerts in the second.")
    data = {"log": file_digest(log), "learned": len(normal), "tested": len(tested), "alerts": sum(is_alert)}

    def store(view: str, method: str, scores: list[float], seed: int | None = None, **details: object) -> None:
        row = {"view": view, "method": method, "seed": seed, **details, **detection(scores, is_alert)}
        print(row, flush=True)
        row |= data | provenance(torch.device("cpu"))
        add_rows(output_dir / "logs.jsonl", [row], itemgetter("view", "method", "seed"))

    def store_bits(view: str, method: str, setting: str, bits: list[float], new: list[str], seed: int | None) -> None:
        costs, sizes, is_normal = np.array(bits), np.array([len(x.encode()) for x in new]), ~np.array(is_alert)
        on_normal = float(costs[is_normal].sum() / sizes[is_normal].sum())
        store(view, method, (costs / sizes).tolist(), seed, setting=setting, normal_bits_per_byte=on_normal)

    store("message", "rule", [float(x.split()[8] in ("FATAL", "FAILURE")) for x in tested])
    for view, dropped in VIEWS.items():
        known, new = ([" ".join(x.split(" ")[dropped:]) + "\n" for x in part] for part in (normal, tested))
        for method in baselines.CANDIDATES:
            setting, cost = baselines.best_of(method, [x.encode() for x in known])
            store_bits(view, method, setting, [cost(x.encode()) for x in new], new, None)
        for seed in seeds:
            store_bits(view, "TriCore", f"{steps} steps", tricore_bits(known, new, steps, seed), new, seed)
    report.write(output_dir, page := (DOCS / "results" if output_dir.resolve() == RESULTS else output_dir) / "logs.md")
    print(f"Wrote {page}")


if __name__ == "__main__":
    run_command("logs", main)
