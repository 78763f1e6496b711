"""Reading one file, in each format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.files import PIECE_LENGTH
from tricore_hf.data.corpus.json_rows import json_rows
from tricore_hf.data.corpus.rows import table_rows

DOCUMENTS = ['Say "é", then\n\nstop; go on.', "NA", "null", "007", "2024-01-01", " 1.50 ", "a\u2028b"]
CELLS = [*DOCUMENTS[:3], None, "", " \n", *DOCUMENTS[3:]]
TEXT = "One line.\n\n  Café, and another.\n"
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESSORS[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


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
    path.write_bytes(COMPRESSORS.get(path.suffix.lower(), bytes)(data))
    return path


def read(location, account=None, **options):
    corpus = Corpus(str(location), **options)
    if account:
        corpus.place_in(account)
    return ["".join(document) for document in corpus.documents(account)]


@pytest.mark.parametrize("compression", ["", ".GZ", ".bz2", ".xz", ".zst"])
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
        ("loose.jsonl", "\n" + as_jsonl() + '\n{"id": 12}\n{"text": NaN}\n'),
        ("a::b.csv", as_csv()),
        ("a::b.parquet", as_parquet()),
        ("array.json", json.dumps([{"text": x} for x in CELLS], indent=2)),
        ("strings.json", json.dumps(CELLS)),
        ("wrapped.json", json.dumps({"version": 1, "data": [{"text": x} for x in CELLS]})),
        ("indented.jsonl", "".join(json.dumps({"text": x}, indent=1) + "\n" for x in CELLS)),
        ("capital.jsonl", as_jsonl(column="Text")),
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


@pytest.mark.parametrize(
    "rows",
    [
        [{"conversationId": f"talk-{i}", "score": i} for i in range(5)],
        [{"source": "the web", "body": None}] * 300 + [{"source": "the web", "body": "At last."}],
    ],
    ids=["ids", "text-further-down"],
)
def test_ids_and_categories_are_not_guessed_to_be_the_text(tmp_path, rows):
    with pytest.raises(ValueError, match=r"Choose one of .* with --text_column"):
        read(write(tmp_path / "a.json", json.dumps(rows)))


def test_a_long_line_comes_in_pieces_even_with_a_line_end_on_the_cut(tmp_path):
    line = "é" * (PIECE_LENGTH - 1)
    path = write(tmp_path / "a.txt", f"{line}\r\n{line}abc\r\n")
    assert [list(x) for x in Corpus(str(path)).documents()] == [[line + "\n", line + "a", "bc\n"]]


ONE, TWO = "The tide turns at six.", "Bring a lamp."


@pytest.mark.parametrize(
    ("name", "content", "skipped"),
    [
        ("a.csv", f"Kind,TEXT \nnews,{ONE}\nnews,{TWO}\n", {}),
        ("a.tsv", f"id,text\n1,{ONE}\n2,{TWO}\n", {}),
        ("a.csv", f"id\ttext\n1\t{ONE}\n2\t{TWO}\n", {}),
        ("a.csv", f'id, text\n1, "{ONE}"\n2, {TWO}\n', {}),
        ("a.csv", f",review\n0,{ONE}\n1,{TWO}\n", {}),
        ("a.csv", f"id,label,review\nr-1,good,{ONE}\nr-2,bad,{TWO},\n", {}),
        ("a.csv", f"sep=|\nid|text\n1|{ONE}\n2|{TWO}\n", {"above the header": 1}),
        ("a.csv", f"Harbour notes, May\n\nid;text\n1;{ONE}\n2;{TWO}\n", {"above the header": 2}),
        ("a.csv", f"Harbour notes,\n,\nid,review\n1,{ONE}\n2,{TWO}\n", {"above the header": 2}),
        ("a.csv", f"Harbour notes, May\nid,text\n1,{ONE}\n2,{TWO}\n", {"above the header": 1}),
        ("a.csv", f"Harbour notes, May\nreview,id\n{ONE},1\n{TWO},2\n", {"above the header": 1}),
        ("a.csv", f"Notes, May, by us\nid,text\n1,{ONE}\n2,{TWO}\n", {"above the header": 1}),
        ("a.csv", f"id, review\n1,{ONE}\n2,{TWO}\n", {}),
        ("a.csv", f"# exported, twice\nid,text\n1,{ONE}\n2,{TWO}\n", {"above the header": 1}),
        ("a.csv", f"Notices\ntext\n{ONE}\n{TWO}\n", {"above the header": 1}),
        ("a.csv", f"id,text\n1,{ONE}\n,\n\n3,\n4\nid,text\n2,{TWO}\n", {"blank": 4, "the header again": 1}),
        ("a.jsonl", as_jsonl([ONE, None, " ", TWO]), {"blank": 2}),
    ],
)
def test_a_table_gives_its_rows_and_counts_its_other_lines(tmp_path, name, content, skipped):
    account = Account()
    assert read(write(tmp_path / name, content), account) == [ONE, TWO]
    assert account.skipped_rows == skipped


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n3\tend\n', ['"Hi" she said', '"open', "end"]),
        ("a.tsv", 'id\ttext\n1\t"two\nlines, ""quoted"""\n', ['two\nlines, "quoted"']),
        ("a.tsv", "text\none, two\n", ["one, two"]),
        ("a.csv", '"a, b, c";text\n1;hello\n', ["hello"]),
        ("a.csv", 'id,text\n1,"Well, no.\nYes, then."\n2,a 3" nail\n', ["Well, no.\nYes, then.", 'a 3" nail']),
    ],
)
def test_quotes_and_separators(tmp_path, name, content, expected):
    assert read(write(tmp_path / name, content)) == expected


def test_a_cell_that_says_text_is_no_header(tmp_path):
    path = write(tmp_path / "a.csv", f"kind,body\ntext,{ONE}\ntext,{TWO}\n")
    assert read(path, column="body") == [ONE, TWO]
    with pytest.raises(ValueError, match=r"Choose one of \['kind', 'body'\]"):
        read(path)


@pytest.mark.parametrize(
    ("content", "column"),
    [(f"7,{ONE}\n8,{TWO}\n", "column2"), (f"{ONE}\n{TWO}\n", "column1"), (f"{ONE};a\n{TWO};b\n", "column1")],
)
def test_a_table_without_a_header_is_read_by_place(tmp_path, content, column):
    path = write(tmp_path / "a.csv", content)
    with pytest.raises(ValueError, match=r"a.csv: it has no header that is known: line 1.*--text_column.*column2"):
        read(path)
    assert read(path, column=column) == [ONE, TWO]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "Café ’s\n"), ("a.csv.gz", 'id,text\n1,"Café ’s\n"\n')])
def test_another_encoding_is_read_when_named(tmp_path, name, content, encoding):
    path = write(tmp_path / name, content.encode(encoding))
    with pytest.raises(ValueError, match=f"{name}: it is not UTF-8.*--text_encoding"):
        read(path)
    assert read(path, encoding=encoding) == ["Café ’s\n"]


def test_a_wrong_encoding_garbles_nothing(tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    for encoding, cause in (("latin-1", "it is UTF-8"), ("utf-16", "UTF-16"), ("base64", "base64 is unknown")):
        with pytest.raises(ValueError, match=cause):
            read(path, encoding=encoding)


def test_rows_come_whole_with_the_line_on_which_they_start(tmp_path):
    cells = [{"prompt": "a\nb", "completion": "c"}, {"prompt": "d", "completion": "e"}]
    for name, content, places in (
        ("a.csv", 'Title\nprompt,completion\n"a\nb",c\n\nd,e\n', ["line 3", "line 6"]),
        ("a.jsonl", "\n\n".join(map(json.dumps, cells)), ["line 1", "line 3"]),
        ("a.json", json.dumps(cells, indent=1), ["line 2", "line 6"]),
    ):
        rows = list(table_rows(write(tmp_path / name, content), Account(), ["prompt"]))
        assert ([x.cells for x in rows], [x.place for x in rows]) == (cells, places)


@given(st.lists(st.dictionaries(st.text(), st.text() | st.booleans() | st.integers() | st.none())), st.integers(1, 9))
def test_json_is_parsed_alike_wherever_a_read_ends(rows, size):
    class Trickle(io.StringIO):
        def read(self, _):
            return super().read(size)

    for content in (json.dumps(rows, indent=1), "".join(json.dumps(x) + "\n" for x in rows)):
        assert [cells for _, cells in json_rows(Trickle(content))] == rows


CHAT = json.dumps({"id": "chat-1", "messages": [{"role": "user", "content": ONE}]})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "it is empty"),
        ("a.txt", "no mark".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-12], "ended before"),
        ("a.txt.zst", COMPRESSORS[".zst"](TEXT.encode())[:-5], "ended before"),
        ("a.txt.gz", TEXT, "Not a gzipped file"),
        ("a.jsonl", "", "it is empty"),
        ("a.jsonl", as_jsonl([None, ""]), "column 'text' is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 is not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', "line 2 of the column 'text' is not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 holds half a character"),
        ("a.jsonl", CHAT, r"inside 'messages'.*\['id', 'messages'\]"),
        ("a.jsonl", '{"source": "a web page", "input_ids": [1, 2]}', "inside 'input_ids'"),
        ("a.jsonl", '{"id": "doc-1", "score": 2}', "no column 'text'"),
        ("a.jsonl", as_jsonl([ONE] * 300) + as_jsonl([TWO], "body"), r"line 301 has no 'text', only \['id', 'body'\]"),
        ("a.jsonl", as_jsonl([ONE], "body") + as_jsonl([TWO]), "line 1 has no 'text'"),
        ("a.jsonl", '["a b"]\n["c d"]\n', "line 2 follows a whole JSON array"),
        ("a.json", '[{"text": "a"},\n', "never closed"),
        ("a.csv", "text\n", "it is empty"),
        ("a.csv", "text\nan unquoted, comma\n", "line 2 has 2 cells"),
        ("a.csv", "id,text\n1,an unquoted\nline break\n", "line 3 has no 'text'"),
        ("a.csv", "text,text\na,b\n", "two of its columns"),
        ("a.csv", "```csv\ntext\na b\n```\n", "code fence"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "opens on line 2 is never closed"),
        ("a.csv", 'id,text\n1,a\n2,"Stray\n3,b\n4,a 3" nail\n', "opens on line 3 ends in mid-cell on line 5"),
        ("a.csv", 'id,text\n1,"Stray\n2,b\n3,a nail of 3"\n', "opens on line 2 takes in the rows below"),
        ("a.tsv", 'text\tkind\na\tx\nb\ty\n"Stray\tx\nof 3"\ty\n', "opens on line 4 takes in the rows below"),
        ("a.parquet", as_parquet()[:-12], "magic bytes not found"),
        ("a.parquet", as_parquet([1, 2], "count"), "no column 'text'"),
        ("a.xlsx", b"PK\x03\x04\xff", "a spreadsheet. Save it as CSV"),
        ("a.DOCX", b"PK\x03\x04\xff", "word processor"),
        ("a.pdf", "%PDF-1.4 in plain ASCII", "a PDF"),
        ("a.tar.gz", gzip.compress(b"a.txt"), "an archive"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 12 else "",
)
def test_an_unreadable_file_is_refused_in_one_line_with_its_name_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError, match=f"^Cannot read .*/{name}: .*{cause}.*$"):
        read(tmp_path / name)


def test_a_link_keeps_the_format_of_its_name(tmp_path):
    (tmp_path / "train.jsonl").symlink_to(write(tmp_path / "3fa9c1", as_jsonl([ONE])))
    assert read(tmp_path / "train.jsonl") == [ONE]


def test_a_pipe_is_refused_and_not_half_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe or a device"):
        read(tmp_path / "pipe")
