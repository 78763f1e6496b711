"""Draws every page and figure from the records and, from the committed ones, the cards and the README's table too."""

from pathlib import Path

from evaluation import cards
from evaluation.babilong import report as babilong
from evaluation.babilong.definition import SHIPPED_READER
from evaluation.benchmark import report as benchmark
from evaluation.command import run_command
from evaluation.equal_state import report as equal_state
from evaluation.hard_tasks import report as hard_tasks
from evaluation.language import report as language
from evaluation.logs import report as logs
from evaluation.pages import write_page
from evaluation.readme import update_readme
from evaluation.records import DOCS, RESULTS
from evaluation.streams import report as streams
from evaluation.study import decoding_report, recall_report, reference_report, tracks_report
from evaluation.time_to_loss import report as time_to_loss
from tricore_hf.pretrained import pretrained_path
from tricore_hf.scores_tricore import CARD_NAME

READER_CARD = Path(pretrained_path(SHIPPED_READER), CARD_NAME)
# Each writes the page of its name, if it has records.
_PAGES = {"language": language, "time_to_loss": time_to_loss, "equal_state": equal_state, "hard_tasks": hard_tasks}
_PAGES |= {"tracks": tracks_report, "recall": recall_report, "decoding": decoding_report, "reference": reference_report}
_PAGES |= {"logs": logs, "streams": streams, "babilong": babilong}


def write_pages(records: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, report in _PAGES.items():
        report.write(records, folder / f"{name}.md")
    if not (pages := [name for name in _PAGES if (folder / f"{name}.md").exists()]):
        raise FileNotFoundError(f"{records} holds no finished run of a study.")
    write_page(folder / "README.md", [], "index.md", pages=pages)
    print(f"Wrote the pages in {folder}")


def main(records: Path = RESULTS) -> None:
    """Redraw everything, and train nothing.

    Args:
        records: The folder of the records. The pages of any but the committed ones go to its subfolder `pages`.
    """
    if records.resolve() != RESULTS:
        return write_pages(records, records / "pages")
    write_pages(RESULTS, DOCS / "results")
    benchmark.write(RESULTS, DOCS / "performance.md")
    cards.main()
    READER_CARD.write_text(babilong.reader_card(RESULTS), encoding="utf-8")
    update_readme()


if __name__ == "__main__":
    run_command("report", main)
