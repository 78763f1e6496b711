"""What the project publishes is what its records give. `python -m evaluation.report` mends a failure here."""

import pytest

from evaluation import cards, report
from evaluation.babilong.report import reader_card
from evaluation.benchmark import report as benchmark
from evaluation.hard_tasks import definition as hard_tasks
from evaluation.language import definition as language
from evaluation.readme import END, START, results_table, update_readme
from evaluation.records import DOCS, RESULTS, ROOT, read_rows
from evaluation.runner import Runner
from evaluation.study import definition as tracks
from tricore_hf.digest_tricore import folder_digest
from tricore_hf.scores_tricore import scored_digest


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def pages(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.md")}


def test_the_result_pages(tmp_path):
    report.write_pages(RESULTS, tmp_path)
    assert pages(tmp_path) == pages(DOCS / "results")


def test_the_performance_page(tmp_path):
    benchmark.write(RESULTS, tmp_path / "performance.md")
    assert pages(tmp_path)["performance.md"] == pages(DOCS)["performance.md"]


def test_the_cards(tmp_path):
    cards.main(RESULTS, tmp_path)
    assert pages(tmp_path) == pages(ROOT / "model_cards")
    assert {path.stem for path in tmp_path.iterdir()} == {"README", *cards.CARDS}
    assert all(name in pages(tmp_path)["books.md"] for name in ("GPT-2", "Mamba-2", "Gated DeltaNet"))


def test_the_readers_card_is_of_the_shipped_weights():
    card = report.READER_CARD.read_text(encoding="utf-8")
    assert card == reader_card(RESULTS)
    assert scored_digest(card) == folder_digest(report.READER_CARD.parent)


def test_the_readmes_table():
    assert f"{START}\n\n{results_table()}\n{END}" in pages(ROOT)["README.md"]


def test_only_the_part_between_the_markers_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr("evaluation.readme.results_table", lambda _: "new\n")
    (readme := tmp_path / "README.md").write_text(f"Before\n{START}\nold\n{END}\nAfter\n")
    update_readme(readme)
    assert readme.read_text() == f"Before\n{START}\n\nnew\n\n{END}\nAfter\n"
    readme.write_text(f"Before\n{START}\nAfter\n")
    with pytest.raises(ValueError, match="needs the lines"):
        update_readme(readme)
    assert readme.read_text().endswith("After\n")


def test_every_record_names_its_commit_and_is_no_smoke_run():
    rows = [row for path in RESULTS.glob("*.jsonl") for row in read_rows(path)]
    assert rows
    assert all(row["commit"] and not row.get("smoke") for row in rows)


def test_the_records_are_the_whole_of_each_study_as_it_is_defined():
    corpora = [x.setup for x in language.STUDY.comparisons(RESULTS)]
    assert {x["setting"] for x in corpora} == set(language.SETTINGS)
    for study, setups in (
        (tracks.STUDY, [{"track": x} for x in tracks.STUDIED_TRACKS]),
        (hard_tasks.STUDY, [{"name": x} for x in hard_tasks.EXPERIMENTS]),
        (language.STUDY, corpora),
    ):
        assert Runner(study, setups, RESULTS).missing() == []
