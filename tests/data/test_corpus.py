"""Reading users' files, folders and datasets."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.hub.stand_in import Repository, StandInHub
from tricore_hf.data.corpus.documents import Corpus, absolute
from tricore_hf.data.corpus.files import PIECE_LENGTH

DOCUMENTS = ['Say "é", then\n\nstop; go on.', "NA", "null", "007", "2024-01-01", " 1.50 ", "a\u2028b"]
CELLS = [*DOCUMENTS[:3], None, "", " \n", *DOCUMENTS[3:]]
TEXT = "One line.\n\n  Café, and another.\n"


def as_csv(cells=CELLS, column="text", separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([("id", column), *enumerate(cells)])
    return file.getvalue()


def as_jsonl(cells=CELLS, column="text"):
    return "".join(json.dumps({"id": i, column: x}, ensure_ascii=False) + "\n" for i, x in enumerate(cells))


def as_parquet(cells=CELLS, column="text"):
    file = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(cells)), column: cells}), file, row_group_size=4)
    return file.getvalue()


def write(path, content):
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def read(location, **options):
    return ["".join(document) for document in Corpus(str(location), **options).documents()]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with StandInHub() as server:
        server.serve_this_process(monkeypatch, tmp_path / "home")
        monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
        yield server


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(
    "save",
    [str, "\ufeff".__add__, lambda x: x.replace("\n", "\r\n"), lambda x: x[:-1]],
    ids=["clean", "bom", "crlf", "no-last-newline"],
)
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.txt", TEXT, [TEXT]), ("a.jsonl", as_jsonl(), DOCUMENTS), ("a.csv", as_csv(), DOCUMENTS)],
    ids=["txt", "jsonl", "csv"],
)
def test_files_as_people_save_them_read_as_the_clean_file(tmp_path, name, content, expected, save, compression):
    assert read(write(tmp_path / (name + compression), save(content))) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", as_parquet()),
        ("a.tsv", as_csv(separator="\t")),
        ("semicolons.csv", as_csv(separator=";")),
        ("a [1]*.CSV", as_csv()),
        ("body.parquet", as_parquet(column="body")),
        ("body.csv", as_csv(column="body")),
        ("body.jsonl", as_jsonl(column="body")),
        ("loose.jsonl", "\n" + as_jsonl() + '\n{"id": "x", "more": [1, {}]}\n'),
    ],
    ids=lambda x: x if len(x) < 20 else "",
)
def test_each_row_with_text_is_a_document(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == DOCUMENTS


def test_a_column_of_numbers_stays_as_written(tmp_path):
    assert read(write(tmp_path / "a.csv", "text\n007\n1.50\n")) == ["007", "1.50"]


def test_the_column_is_chosen_by_name(tmp_path):
    path = write(tmp_path / "a.csv", "title,body\nA,first\nB,second\n")
    assert read(path, column="body") == ["first", "second"]
    for column in (None, "bdy"):
        with pytest.raises(ValueError, match=r"a.csv.*Choose one of \['title', 'body'\] with --text_column"):
            read(path, column=column)


def test_a_long_line_comes_in_pieces_even_with_a_line_end_on_the_cut(tmp_path):
    line = "é" * (PIECE_LENGTH - 1)
    path = write(tmp_path / "a.txt", f"{line}\r\n{line}abc\r\n")
    assert [list(x) for x in Corpus(str(path)).documents()] == [[line + "\n", line + "a", "bc\n"]]


def test_a_folder_is_read_in_order_without_hidden_and_other_files(tmp_path, caplog):
    files = {"c.txt": "four", "b/z.md.gz": "three", "a.jsonl": as_jsonl(["one", "two"])}
    for name, content in (
        files | dict.fromkeys([".a.txt", ".git/a.txt", "cover.png", "README.md", "a.json"], "no")
    ).items():
        write(tmp_path / name, content)
    assert read(tmp_path) == ["one", "two", "three\n", "four\n"]
    assert "Skipping 3 file(s)" in caplog.text
    with pytest.raises(ValueError, match="holds no data files"):
        read(write(tmp_path / "pictures" / "a.png", "no").parent)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "it is empty"),
        ("a.txt", TEXT.encode("latin-1"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-12], "ended before"),
        ("a.txt.gz", TEXT.encode(), "Not a gzipped file"),
        ("a.jsonl", as_jsonl([None, ""]).encode(), "column 'text' is empty"),
        ("a.jsonl", as_jsonl().encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 7}', "row 2 of the column 'text' is not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogates"),
        ("a.jsonl.gz", gzip.compress(as_jsonl().encode())[:-12], "ended before"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.csv", b"text\n", "it is empty"),
        ("a.csv", as_csv().encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text\nan unquoted, comma\n", "Expected 1 fields in line 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "EOF inside string"),
        ("a.parquet", as_parquet()[:-12], "magic bytes not found"),
        ("a.parquet", as_parquet([1, 2], "count"), "no column 'text'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause):
    write(tmp_path / "0.txt", TEXT)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read .*/{name}: .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize("location", ["books", "data/books", "dta/a.txt", "dta/a.gz", "./dta/books", "a/b/c", "json"])
def test_a_mistyped_path_is_not_taken_for_a_dataset(hub, tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert absolute(location) == str(tmp_path / location)
    with pytest.raises(FileNotFoundError, match=f"No such file or folder: {location}"):
        read(location)


def test_an_empty_name_is_not_the_working_directory():
    with pytest.raises(ValueError, match="name of the text is empty"):
        read(absolute(""))


CARD = """---
configs:
- {config_name: plays, default: true, data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]}
- {config_name: poems, data_files: [{split: train, path: c.parquet}]}
---
"""
DATASET = {"README.md": CARD.encode(), "a.parquet": as_parquet(), "b.parquet": as_parquet(["b"])}
DATASET["c.parquet"] = as_parquet(["c"], "verse")


@pytest.mark.parametrize("on_hub", [True, False], ids=["hub", "folder"])
def test_a_dataset_is_read_by_config_and_split(hub, tmp_path, on_hub):
    hub.repositories["datasets/someone/books"] = Repository(DATASET)
    for name, content in DATASET.items():
        write(tmp_path / "books" / name, content)
    location = absolute("someone/books") if on_hub else tmp_path / "books"
    assert read(location, split=None if on_hub else "train") == DOCUMENTS
    assert read(location, split="test") == ["b"]
    assert read(location, config="poems") == ["c"]
    with pytest.raises(ValueError, match=r"books: .*\['train', 'test'\]"):
        read(location, split="dev")
    with pytest.raises(ValueError, match=r"books: .*\['plays', 'poems'\]"):
        read(location, config="novels")


def test_a_missing_dataset_is_named(hub):
    with pytest.raises(ValueError, match="someone/boks: there is no such file or folder, and the Hub"):
        read("someone/boks")
