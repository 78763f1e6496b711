"""Files and folders that could be misread without a word."""

import pytest

from tricore_hf.data.corpus.documents import Corpus, absolute
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source


def documents(path):
    return ["".join(pieces) for pieces in Corpus(absolute(str(path))).documents()]


def test_a_link_keeps_the_format_of_its_name(tmp_path):
    (tmp_path / "3fa9c1").write_text('{"text": "one", "email": "x"}\n')
    (tmp_path / "train.jsonl").symlink_to("3fa9c1")
    assert documents(tmp_path / "train.jsonl") == ["one"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n3\tend\n', ['"Hi" she said', '"open', "end"]),
        ("a.tsv", 'id\ttext\n1\t"two\nlines, ""quoted"""\n', ['two\nlines, "quoted"']),
        ("a.tsv", "text\none, two\n", ["one, two"]),
        ("a.csv", '"a, b, c";text\n1;hello\n', ["hello"]),
    ],
)
def test_quotes_and_separators(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert documents(tmp_path / name) == expected


def test_an_empty_file_does_not_spoil_a_folder(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "b.txt").write_text("one\n")
    assert documents(tmp_path) == ["one\n"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "no mark".encode("utf-16-le"), "not UTF-8"),
        ("a.json", b'[{"text": "one"}]', "JSON Lines"),
        ("a.jsonl", b"", "it is empty"),
        ("a.jsonl.bz2", b"BZh", "only gzip"),
    ],
)
def test_unreadable_forms_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        documents(tmp_path / name)


def test_validation_text_is_never_trained_on(tmp_path):
    for name in ("a.txt", "held_out.txt"):
        (tmp_path / name).write_text("some text\n" * 50)
    for text in (tmp_path, tmp_path / "held_out.txt"):
        with pytest.raises(ValueError, match="overlaps the training text"):
            load_source(Recipe(text=str(text), validation_text=str(tmp_path / "held_out.txt")))
