"""The language study's part of results.md."""

from pathlib import Path
from string import Template

from evaluation.language.figures import draw_language
from evaluation.language.results import Comparison, comparisons
from evaluation.language.settings import LABELS, PEERS, RATES, SWEPT
from evaluation.markdown import duration, machines, table
from tricore_hf.cards import code_span


def _description(comparison: Comparison) -> str:
    recipe = comparison.first["recipe"]
    model, tokens = recipe["model"], recipe["steps"] * recipe["batch_size"] * recipe["context"]
    held_out = code_span(recipe["validation_text"]) if recipe["validation_text"] else "its last 10%"
    return (
        f"{model['num_hidden_layers']} layers of width {model['hidden_size']}, dropout {model['dropout']:g}, "
        f"{recipe['steps']:,} steps of {recipe['batch_size']} × {recipe['context']} bytes ({tokens / 1e6:.1f}M) of "
        f"{code_span(recipe['text'])}, scored on at most {recipe['validation_max_tokens']:,} bytes of {held_out}."
    )


def _scores(comparison: Comparison) -> str:
    rows = []
    for arm in comparison.arms:
        runs, seconds = comparison.runs(arm), comparison.step_seconds(arm)
        recipe, (trained, *longer) = runs[0]["recipe"], runs[0]["by_context"]
        change = f"{longer[-1]['bits_per_byte'] - trained['bits_per_byte']:+.3f}" if longer else "cannot run"
        rows.append(
            [
                LABELS[arm],
                f"{runs[0]['parameters']:,}",
                recipe["learning_rate"],
                ", ".join(str(run["recipe"]["seed"]) for run in runs),
                ", ".join(f"{run['metrics']['loss']:.3f}" for run in runs),
                f"{comparison.mean(arm, 'bits_per_byte'):.3f}",
                change,
                duration(seconds * recipe["steps"]) if seconds else "–",
            ]
        )
    header = ["Model", "Parameters", "Rate", "Seeds", "Nats a byte", "Bits a byte", "Change at 32× context", "Training"]
    return table(header, rows)


def _findings(comparison: Comparison) -> str:
    def against(arm: str, other: str) -> str:
        gap = comparison.mean(arm, "bits_per_byte") - comparison.mean(other, "bits_per_byte")
        return f"{abs(gap):.3f} {'behind' if gap > 0 else 'ahead of'} {LABELS[other]}"

    arms, sentences = comparison.arms, []
    if "tricore" in arms and (peers := [against("tricore", peer) for peer in PEERS if peer in arms]):
        sentences.append(f"In bits a byte, TriCore is {', '.join(peers)}.")
    if {"tricore", "no_hops"} <= set(arms):
        sentences.append(f"Without its extra hops it is {against('no_hops', 'tricore')} with them.")
    if {"half", "gpt2"} <= set(arms):
        sentences.append(f"On half the tokens it is {against('half', 'gpt2')} on all of them.")
    return " ".join(sentences)


def _sweeps(found: list[Comparison]) -> str:
    rows = []
    for comparison in found:
        for arm in SWEPT:
            if runs := {x["recipe"]["learning_rate"]: x for x in comparison.of("sweep", arm)}:
                losses = [f"{runs[rate]['metrics']['loss']:.3f}" if rate in runs else "–" for rate in RATES]
                rows.append([comparison.title, LABELS[arm], next(iter(runs.values()))["recipe"]["steps"], *losses])
    return table(["Setting", "Model", "Steps", *map(str, RATES)], rows)


def language_section(records: Path, folder: Path) -> str:
    found = comparisons(records)
    if not found:
        return "## Language\n\nNo run has finished.\n"
    draw_language(found, folder / "language.png")
    parts = [f"### {x.title}\n\n{_description(x)}\n\n{_scores(x)}\n\n{_findings(x)}" for x in found]
    return Template(Path(__file__).with_name("template.md").read_text(encoding="utf-8")).substitute(
        machines=machines(row for x in found for row in x.rows), comparisons="\n\n".join(parts), sweeps=_sweeps(found)
    )
