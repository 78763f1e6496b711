"""Trains the models, scores them at each length, and draws the results."""

from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.babilong.definition import LENGTHS, PLAIN_TASKS, READER, STUDY, TASKS, tasks_of
from evaluation.babilong.scoring import BOOKS, OTHER, Scorer
from evaluation.command import check_names, run_command
from evaluation.runner import Runner
from training.babilong import write_training_data
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.locations import absolute
from tricore_hf.data.corpus.overlap import NOTABLE, copied_share
from tricore_hf.data.corpus.tokens import read_corpus
from tricore_hf.data.examples.background import Background
from tricore_hf.data.tokenizers import byte_tokenizer


def _check_held_out(held_out: str, books: str) -> None:
    tokenizer = byte_tokenizer()
    share = copied_share(read_corpus(Corpus(held_out), tokenizer), read_corpus(Corpus(books), tokenizer), tokenizer)
    if share >= NOTABLE:
        raise ValueError(f"About {share:.0%} of {held_out} is also in {books}, which training reads. Name other text.")


def main(
    babi: Path,
    books: str,
    held_out_books: str,
    other_text: str | None = None,
    tasks: list[str] | None = None,
    plain: bool = False,
    longest: str = "10M",
    test: bool = False,
    output_dir: Path = Path("runs/babilong"),
    work_dir: Path = Path("runs/babilong"),
    **options: Any,
) -> None:
    """Run the study. It goes on from the runs and the scores that are stored, and from a stopped run's checkpoint.

    Args:
        babi: bAbI's folder `en-10k`.
        books: The background for training.
        held_out_books: The background for scoring. Ten million tokens need 40 MB.
        other_text: A background of another kind to score in too, such as technical prose.
        tasks: Only these, as in `--tasks [qa1,reader]`. The reader is one model for qa1 to qa5.
        plain: Whether to run plain bAbI, on all 20 tasks, in the place of BABILong.
        longest: The longest length to score for now, such as 128K.
        test: Whether to score bAbI's test files, and not the validation stories. Do it last, and in other books.
        output_dir: The folder for the records and the pages.
        work_dir: The folder for the examples and the models.
    """
    known = PLAIN_TASKS if plain else [*TASKS, READER]
    check_names("task", tasks, known)
    check_names("length", [longest], LENGTHS)
    scored_in = {BOOKS: held_out_books} | ({OTHER: other_text} if other_text else {})
    for location in scored_in.values():
        _check_held_out(location, books)
    shared = {"background": None if plain else absolute(books)}
    setups = [
        {"task": task, "examples": absolute(str(work_dir.absolute() / "data" / task)), **shared}
        for task in tasks or known
    ]
    runner = Runner(STUDY, setups, output_dir, **options)
    for setup in setups:
        write_training_data(babi, tasks_of(setup), Path(str(setup["examples"])))
    runner.train()

    backgrounds = {kind: Background.read(Corpus(x)) for kind, x in scored_in.items()}
    scorer = Scorer(babi, backgrounds, "test" if test else "validation", work_dir / "models", output_dir)
    cells = [x for comparison, arm in runner.chosen for x in scorer.cells(comparison, arm)]
    for run, cell in sorted(cells, key=lambda x: LENGTHS[x[1]["length"]].tokens):
        if LENGTHS[cell["length"]].tokens <= LENGTHS[longest].tokens:
            scorer.score(run, cell)
    report.main(output_dir)


if __name__ == "__main__":
    run_command("babilong", main)
