"""The language study's part of results.md."""

from pathlib import Path

from evaluation.language.figures import draw_language
from evaluation.language.results import Comparison, comparisons
from evaluation.language.settings import LABELS, PEERS, SWEPT
from evaluation.markdown import duration, fill_template, machines, table
from evaluation.records import Row
from tricore_hf.cards import code_span


def _description(comparison: Comparison) -> str:
    recipe = comparison.first["recipe"]
    model, tokens = recipe["model"], recipe["steps"] * recipe["batch_size"] * recipe["context"]
    held_out = code_span(recipe["validation_text"]) if recipe["validation_text"] else "its last 10%"
    return (
        f"{model['num_hidden_layers']} layers of width {model['hidden_size']}, dropout {model['dropout']:g}, "
        f"mixed precision {recipe['mixed_precision']}, "
        f"{recipe['steps']:,} steps of {recipe['batch_size']} × {recipe['context']} bytes ({tokens / 1e6:.1f}M) of "
        f"{code_span(recipe['text'])}, scored on at most {recipe['validation_max_tokens']:,} bytes of {held_out}."
    )


def _loss(run: Row) -> str:
    if run["metrics"]["loss"] is None:
        return "diverged"
    return f"{run['metrics']['loss']:.3f}" + (f" (best step {run['best_loss']:.3f})" if "best_loss" in run else "")


def _at_longest_context(run: Row) -> str:
    if len(run["by_context"]) < 2:
        return "cannot run" if run["arm"] == "gpt2" else "–"
    trained, *_, longest = run["by_context"]
    return f"{longest['bits_per_byte'] - trained['bits_per_byte']:+.3f} at {longest['context'] // trained['context']}×"


def _scores(comparison: Comparison) -> str:
    rows = []
    for arm in comparison.arms:
        runs, seconds = comparison.runs(arm), comparison.step_seconds(arm)
        recipe = runs[0]["recipe"]
        rows.append(
            [
                LABELS[arm],
                f"{runs[0]['parameters']:,}",
                recipe["learning_rate"],
                ", ".join(str(run["recipe"]["seed"]) for run in runs),
                ", ".join(map(_loss, runs)),
                f"{comparison.mean(arm, 'bits_per_byte'):.3f}",
                _at_longest_context(runs[0]),
                duration(seconds * recipe["steps"]) if seconds else "–",
            ]
        )
    header = ["Model", "Parameters", "Rate", "Seeds", "Nats a byte", "Bits a byte", "Change in longer rows", "Training"]
    return table(header, rows)


def _findings(comparison: Comparison) -> str:
    def against(arm: str, other: str) -> str:
        gap = comparison.mean(arm, "bits_per_byte") - comparison.mean(other, "bits_per_byte")
        return f"{abs(gap):.3f} {'behind' if gap > 0 else 'ahead of'} {LABELS[other]}"

    arms, sentences = comparison.arms, []
    if "tricore" in arms and (peers := [against("tricore", peer) for peer in PEERS if peer in arms]):
        sentences.append(f"In bits a byte, TriCore is {', '.join(peers)}.")
    if {"tricore", "hops"} <= set(arms):
        sentences.append(f"With two extra hops it is {against('hops', 'tricore')} without them.")
    if {"half", "gpt2"} <= set(arms):
        sentences.append(f"On half the tokens it is {against('half', 'gpt2')} on all of them.")
    return " ".join(sentences)


def _sweeps(found: list[Comparison]) -> str:
    rows = []
    for comparison in found:
        for arm in SWEPT:
            if runs := comparison.sweep(arm):
                losses = ", ".join(f"{run['recipe']['learning_rate']}: {_loss(run)}" for run in runs)
                rows.append([comparison.title, LABELS[arm], runs[0]["recipe"]["steps"], losses])
    return table(["Setting", "Model", "Steps", "Rate: loss"], rows)


def language_section(records: Path, folder: Path) -> str:
    found = comparisons(records)
    if not found:
        return "## Language\n\nNo run has finished.\n"
    draw_language(found, folder / "language.png")
    parts = [f"### {x.title}\n\n{_description(x)}\n\n{_scores(x)}\n\n{_findings(x)}" for x in found]
    return fill_template(
        Path(__file__).with_name("template.md"),
        machines=machines(row for x in found for row in x.rows if "hardware" in row),
        comparisons="\n\n".join(parts),
        sweeps=_sweeps(found),
    )
