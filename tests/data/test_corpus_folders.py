"""Which of a folder's files are read, and the account of it."""

import json
import sys

import pytest

from tests.data.test_corpus import ONE, TWO, as_csv, as_jsonl, as_parquet, read, write
from tricore_hf.data.corpus.account import Account
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source


def fill(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def skipped(account):
    return {why: x["examples"] for why, x in account.skipped_files.items()}


def test_every_file_is_read_in_order_or_counted(tmp_path):
    data = {"c.txt": "four", "b/z.md.gz": "three", "a.jsonl": as_jsonl(["one", "two"]), "d.json": '["fifth one"]'}
    others = dict.fromkeys([".a.txt", ".git/a.txt", "cover.png", "README.md"], "no")
    others |= {"about.json": '{"title": "My data"}', "labels.json": '["good", "bad"]'}
    account = Account()
    folder = fill(tmp_path, data | others | {"e.txt": "", "f.txt": "\n", "g.csv": "id,text\n"})
    assert read(folder, account) == ["one", "two", "three\n", "four\n", "fifth one"]
    assert account.files == 4
    assert skipped(account) == {
        "hidden": [".a.txt", ".git"],
        "metadata": ["README.md", "about.json", "labels.json"],
        "not a data format": ["cover.png"],
        "empty": ["e.txt", "f.txt", "g.csv"],
    }


def test_the_account_adds_up_without_the_datasets_library_and_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    files = {"a.csv": "Notices\n\n" + as_csv([ONE, ""]), "b.json": json.dumps([{"text": TWO}]), "c.txt.gz": "x" * 99}
    folder = fill(tmp_path / "data", files | {"d.parquet": as_parquet(["last"]), "e.png": ""})
    first = load_source(Recipe(text=str(folder), context=4))
    size = len(ONE + TWO) + 100 + 4
    assert first.describe().splitlines() == [
        f"Read {folder} (column 'text'): 4 files, 4 documents, {size} bytes, {size + 3} tokens.",
        "  Skipped 1 file (not a data format): e.png",
        "  Skipped 2 rows (above the header)",
        "  Skipped 1 row (blank)",
        "Training on 127 tokens, with 15 held out from the text's end.",
    ]
    monkeypatch.setattr("tricore_hf.data.corpus.tokens._write", lambda *_: pytest.fail("It was read again."))
    moved = folder.rename(tmp_path / "moved")
    expected = json.loads(json.dumps(first.account))
    expected["text"]["location"] = str(moved)
    assert load_source(Recipe(text=str(moved), context=4)).account == expected


def test_a_run_inside_the_folder_changes_nothing(tmp_path, monkeypatch):
    recipe = Recipe(text=str(fill(tmp_path, {"a.txt": ONE * 9})), context=4)
    before = load_source(recipe)
    fill(tmp_path, {"runs/a/checkpoint.safetensors": "x" * 9999, "runs/a/notes.txt": TWO})
    monkeypatch.setattr("tricore_hf.data.corpus.tokens._write", lambda *_: pytest.fail("It was read again."))
    after = load_source(recipe)
    assert after.fingerprint == before.fingerprint
    assert "Skipped 1 file (a model's folder): runs/a" in after.describe()


def test_a_folder_of_other_files_is_read_only_by_pattern(tmp_path):
    modules = {f"src/m{i}.py": f"x = {i}\n" for i in range(9)}
    folder = fill(tmp_path, modules | {"requirements.txt": "numpy\n" * 40, "top.PY.gz": "top\n"})
    with pytest.raises(ValueError, match=r'mostly other formats.*--text_include, as in "\*\.py"'):
        read(folder)
    assert read(folder, include="*.py") == read(folder, include="**/*.py") == [*modules.values(), "top\n"]
    assert read(folder, include="src/m1.*, top.py") == ["x = 1\n", "top\n"]
    with pytest.raises(ValueError, match=r"No file in .* matches --text_include '\*\.rs'"):
        read(folder, include="*.rs")
    with pytest.raises(ValueError, match=r"--text_include .* is no folder"):
        load_source(Recipe(text=str(folder / "requirements.txt"), text_include="*.py"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.png": "no"}, "holds no data files"),
        ({"notes.txt": "See the sheet.", "data.xlsx": "x" * 1000}, "mostly other formats"),
        ({"a.txt": "\n", "b.txt": ""}, "it is empty"),
        ({"a.txt": ONE, "b.txt": "é".encode("latin-1")}, r"b\.txt: it is not UTF-8"),
    ],
)
def test_a_folder_is_refused_by_name(tmp_path, files, cause):
    with pytest.raises(ValueError, match=cause):
        read(fill(tmp_path, files))


def test_links_never_lead_to_a_text_twice(tmp_path):
    folder = fill(tmp_path / "data", {"a/one.txt": ONE})
    fill(tmp_path, {"outside/two.txt": TWO, "secret.txt": "not asked for"})
    for name, target in {"a/loop": "..", "b": "a", "c": "../outside", "d.txt": "a/one.txt", "up": ".."}.items():
        (folder / name).symlink_to(target)
    assert read(folder) == [ONE + "\n", TWO + "\n"]
    (folder / "gone.txt").symlink_to("nothing")
    with pytest.raises(FileNotFoundError, match=r"gone\.txt is a link"):
        read(folder)


def test_a_text_is_read_once_however_it_is_stored(tmp_path):
    book, account = "A long line.\n" * 6000, Account()
    files = {"a.txt": book, "a.txt.gz": book, "b.txt": book + "More.\n", "c.md": book.replace("\n", "\r\n")}
    folder = fill(tmp_path, files | {"d.csv": as_csv([ONE, TWO]), "d.jsonl": as_jsonl([ONE, TWO])})
    assert read(folder, account) == [book, book + "More.\n", ONE, TWO]
    assert skipped(account) == {"a copy of an earlier file": ["a.txt.gz", "c.md", "d.jsonl"]}


def parts(**options):
    splits = load_source(Recipe(**options, context=2)).splits
    return [bytes(splits[x].read()["id"].tolist()).decode() for x in ("train", "test")]


@pytest.mark.parametrize("layout", ["{}.jsonl", "{}/part.jsonl", "data/{}-00000-of-00001.jsonl", "wiki.{}.jsonl.gz"])
def test_splits_are_splits(tmp_path, layout):
    names = {"train": "Training.", "validation": "Validating.", "test": "Testing."}
    text = str(fill(tmp_path, {layout.format(name): as_jsonl([x]) for name, x in names.items()}))
    assert parts(text=text) == parts(text=text, validation_text=text) == ["Training.", "Validating."]
    assert parts(text=text, validation_text=text, validation_split="validation") == ["Training.", "Validating."]
    assert parts(text=text, validation_text=f"{text}/{layout.format('test')}") == ["Training.", "Testing."]
    assert parts(text=text, validation_fraction=0.5) == ["Trai", "ning."]
    with pytest.raises(ValueError, match=r"no split 'extra'\. Choose one of \[.*'validation'"):
        parts(text=text, validation_split="extra")


def test_chance_names_make_no_splits(tmp_path):
    books = {"a night train.txt": "one", "b test pilot.txt": "two", "c.txt": "the longest book"}
    assert len(read(fill(tmp_path / "books", books))) == 3
    assert len(read(fill(tmp_path / "code", {"train.py": "a", "test_a.py": "b"}), include="*.py")) == 2


def test_a_named_split_of_text_files_gives_lines_as_load_dataset_does(tmp_path):
    folder = fill(tmp_path, {"train.txt": "one\n\ntwo\n", "dev.txt": "three\n"})
    assert (read(folder), read(folder, split="train")) == (["one\n\ntwo\n"], ["one", "two"])
    assert read(folder, split="validation") == read(folder, split="dev") == ["three"]


@pytest.mark.parametrize("others", [{}, {"notes.txt": ONE}])
def test_documents_in_json_files_are_not_all_skipped_as_metadata(tmp_path, others):
    folder = fill(tmp_path, {f"{i}.json": json.dumps({"content": f"Story {i}."}) for i in range(5)} | others)
    with pytest.raises(ValueError, match=r"mostly JSON files that have no 'text'.*--text_column"):
        read(folder)
    assert read(folder, column="content")[:5] == [f"Story {i}." for i in range(5)]
