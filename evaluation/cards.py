"""Writes the cards of the recipes that a user would start from, and their index, from the records of real runs."""

from collections.abc import Iterator
from pathlib import Path

from evaluation.command import run_command
from evaluation.comparison import Comparison
from evaluation.equal_state.report import read_tasks
from evaluation.hard_tasks.report import read_experiments
from evaluation.language.definition import PEERS
from evaluation.language.report import read_comparisons
from evaluation.pages import table, write_page
from evaluation.records import RESULTS, ROOT, Row
from evaluation.study.tracks_report import read_tracks
from tricore_hf.cards import model_card

CARDS = {
    "nanogpt_cpu": "The `text_cpu` recipe on Tiny Shakespeare",
    "books": "The same model on 5M bytes of books",
    "mutation": "Variables that are overwritten: the model of `make demo`",
    "four_hop": "Chains of four facts, followed in one layer",
    "no_roles_mutation": "The mutation task without token roles",
    "mqar": "Multi-query associative recall",
}


def _strongest(comparison: Comparison, baseline: str) -> list[Row]:
    """The first seed of whichever of a baseline's arms scores best, if it has any."""
    runs = [runs[0] for arm, runs in comparison.finished.items() if arm.startswith(baseline)]
    return sorted(runs, key=lambda run: run["metrics"].get("mean_accuracy", run["metrics"]["accuracy"]))[-1:]


def _runs(records: Path) -> Iterator[tuple[str, list[Row], list[Row]]]:
    """Each possible card's name, TriCore's runs, and the first seed of each baseline. Of one name, the last counts."""
    for x in read_comparisons(records):
        yield x.setup["setting"], x.runs("tricore"), [row for peer in PEERS for row in x.runs(peer)[:1]]
    for name, x in read_experiments(records).items():
        yield name.removesuffix("_64"), x.runs("tricore"), []
    equal = read_tasks(records)
    peers = {name: _strongest(x, "gated_deltanet") + _strongest(x, "mamba2") for name, x in equal.items()}
    for name, x in read_tracks(records).items():
        yield name, x.runs("default"), _strongest(x, "gpt2") + peers.get(name, [])
    if mqar := equal.get("mqar"):
        yield "mqar", mqar.runs("tricore"), peers["mqar"]


def main(records: Path = RESULTS, output_dir: Path = ROOT / "model_cards") -> None:
    """Write each card that the records hold a run for.

    Args:
        records: The folder that holds the studies' records.
        output_dir: The folder for the cards.
    """
    found = {name: (runs[0], baselines) for name, runs, baselines in _runs(records) if runs and name in CARDS}
    output_dir.mkdir(parents=True, exist_ok=True)
    for name, (run, baselines) in found.items():
        model_card(run, baselines, has_weights=False, name=name).save(output_dir / f"{name}.md")
    rows = [[f"[{name}]({name}.md)", about] for name, about in CARDS.items() if name in found]
    write_page(output_dir / "README.md", [], "cards.md", cards=table(["Card", "Model"], rows))
    print(f"Wrote the cards in {output_dir}")


if __name__ == "__main__":
    run_command("cards", main)
