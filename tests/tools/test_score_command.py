"""`tricore score` on files and pipes."""

import gzip
import io
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.model.helpers import NO_ROLES, make_model
from tricore_hf import TriCoreCache
from tricore_hf.cli import main
from tricore_hf.commands import score as command
from tricore_hf.commands.terminal import printable
from tricore_hf.data.corpus import lines as reading
from tricore_hf.data.tokenizers import byte_tokenizer, own_tokenizer
from tricore_hf.line_scores import LineScore
from tricore_hf.loading import load_model

LINES = ["GET /index 200", "", "naïve 日本語 <|tricore_pad|>", "GET /about 404", "  indented"]
TEXT = "".join(x + "\n" for x in LINES)


def save_model(folder, tokenizer):
    make_model(dtype=torch.float32, vocab_size=len(tokenizer), num_hidden_layers=1, **NO_ROLES).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model", byte_tokenizer())
    Path("a.log").write_bytes(TEXT.encode())


@pytest.fixture
def score(capsys, monkeypatch):
    def run(*options, piped=None):
        if piped is not None:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        main(["score", "model", *options, "--device=cpu"])
        return [json.loads(x) for x in capsys.readouterr().out.splitlines()]

    return run


def stored(name):
    return [json.loads(x) for x in Path(name).read_text().splitlines()]


def approximately(records):
    return [x | {name: pytest.approx(x[name], rel=1e-4) for name in ("bits", "bits_per_byte")} for x in records]


@torch.no_grad()
@pytest.mark.parametrize("subwords", [False, True])
def test_each_line_gets_the_models_loss_given_the_lines_before(subwords, score):
    if subwords:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        backend.train_from_iterator(
            LINES[:1], trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        )
        save_model("model", own_tokenizer(backend))
    model, tokenizer = load_model("model", "cpu")
    rows = tokenizer([x + "\n" for x in LINES], split_special_tokens=True).input_ids
    ids = torch.tensor([x for row in rows for x in row])
    losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    bits = [x.sum().item() / math.log(2) for x in torch.cat([torch.zeros(1), losses]).split(list(map(len, rows)))]
    sizes = [len(x.encode()) + 1 for x in LINES]
    sizes[0] -= len(tokenizer.decode(ids[:1]))
    expected = [
        {"line": number, "text": text, "bits_per_byte": cost / size, "bits": cost, "bytes": size}
        for number, (text, cost, size) in enumerate(zip(LINES, bits, sizes, strict=True), 1)
    ]
    assert score("a.log") == approximately(expected)


def test_a_file_as_people_save_it_scores_as_the_clean_one(score):
    expected = score("a.log")
    Path("windows.log").write_bytes(TEXT[:-1].replace("\n", "\r\n").encode("utf-8-sig"))
    Path("wide.log").write_bytes(TEXT.encode("utf-16"))
    Path("a.log.gz").write_bytes(gzip.compress(TEXT.encode()))
    for options in (["windows.log"], ["a.log.gz"], ["wide.log", "--text_encoding=utf-16"]):
        assert score(*options) == approximately(expected)
    assert score(piped=TEXT) == score("-", piped=TEXT) == expected
    assert score(piped="") == []
    with pytest.raises(SystemExit, match=r"wide\.log: it starts like UTF-16"):
        score("wide.log")


@given(st.lists(st.text("a\r\né", max_size=12), max_size=6))
def test_lines_do_not_depend_on_how_the_text_arrives(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "PIECE_LENGTH", 3)
        whole, singly = ([x for parts in reading.split_lines(y) for x in parts] for y in (texts, "".join(texts)))
    assert whole == singly
    assert all(0 < len(x) <= 3 for x in whole)
    assert "".join(whole).replace("\r", "").rstrip("\n") == "".join(texts).replace("\r", "").rstrip("\n")


def test_a_bad_byte_and_a_huge_line_do_not_end_the_job(score, monkeypatch, capsys):
    Path("b.log").write_bytes(b"a\xff\x00b\n" + b"x" * 300 + b"\nlast")
    whole = score("b.log")
    assert [x["text"] for x in whole] == ["a\ufffd\x00b", "x" * 300, "last"]
    monkeypatch.setattr(reading, "PIECE_LENGTH", 50)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 64)
    whole[1] |= {"text": "x" * 50, "truncated": True}
    assert score("b.log") == approximately(whole)
    Path("b.log").write_bytes(b"a\xff\n" + b"\xff" * 300 + b"\n" + b"x" * 300 + b"\xff\nlast")
    main(["score", "model", "b.log", "--top=1"])
    assert "U+FFFD: 3." in capsys.readouterr().err


def test_options_may_stand_before_the_file_and_a_dash_is_standard_output(score):
    assert score("--output", "-", "a.log") == score("a.log")
    assert not Path("-").exists()


def test_top_spells_out_what_the_outputs_encoding_lacks(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    main(["score", "model", "a.log", "--top=5"])
    printed = written.getvalue().decode("cp1252")
    assert len(printed.splitlines()) == 6
    assert "naïve" in printed
    assert r"\u65e5\u672c\u8a9e" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="It has no named pipes among its files")
def test_a_named_pipe_without_a_writer_leaves_room_to_heed_a_signal():
    os.mkfifo("pipe")
    (rescue := threading.Timer(10, Path("pipe").write_text, ["too late\n"])).start()
    lines = reading.read_lines(Path("pipe"))
    first = next(lines)
    rescue.cancel()
    assert first == []
    Path("pipe").write_text("a\n")
    assert [x for parts in lines for x in parts] == ["a\n"]


def test_top_ranks_lines_and_no_text_reaches_the_terminal_raw(capsys):
    Path("b.log").write_bytes((TEXT + "\x1b]0;title\x07\x9b2J\u202eabc\rdef\x7f\n").encode())
    main(["score", "model", "b.log", "--top=6", "--output=scores.jsonl"])
    main(["score", "model", "b.log"])
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable()
    ranked = sorted(stored("scores.jsonl"), key=lambda x: -x["bits_per_byte"])
    assert [int(x.split()[0]) for x in printed.splitlines()[1:7]] == [x["line"] for x in ranked]
    main(["score", "model", "b.log", "--top=2"])
    assert capsys.readouterr().out.splitlines() == printed.splitlines()[:3]


@pytest.mark.parametrize(
    ("text", "costly", "expected"),
    [
        ("é disk on fire now\n", [4, 9, 10], "é «disk on» fire now"),
        ("a «b» 日本\n", [10], "a \\xabb\\xbb «日本»"),
        ("cut\n", [3], "cut«\\n»"),
        ("-" * 900 + "x" + "-" * 900 + "\n", [900], "…" + "-" * 200 + "«x»" + "-" * 199 + "…"),
    ],
    ids=range(4),
)
def test_the_unexpected_words_are_marked(text, costly, expected):
    bits = np.ones(len(text.encode()))
    bits[costly] = 9
    assert LineScore(1, text, 0, 0, bits, np.ones(len(bits), np.uint8)).marked(printable) == expected


def test_a_saved_state_goes_on_as_if_nothing_had_stopped(score):
    expected, cut = score("a.log"), TEXT.index("naïve")
    score("--save_state=states/first", piped=TEXT[:cut])
    assert score("--load_state=states/first", piped=TEXT[cut:]) == approximately(expected[2:])
    Path("b.log").write_bytes(TEXT[cut:].encode())
    assert score("b.log", "--load_state=states/first")[:1] == approximately([expected[2] | {"line": 1}])


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled there")
def test_a_monitor_answers_each_line_at_once_and_survives_a_restart(score, monkeypatch):
    expected, options = score("a.log"), ["--load_state=state", "--save_state=state", "--output=scores.jsonl"]
    (source, sink), answered = os.pipe(), []

    def saved_lines():
        return Path("state").exists() and TriCoreCache.load_with_extras("state")[1]["lines"]

    def write_and_wait():
        for number, line in enumerate(LINES[:2], 1):
            os.write(sink, f"{line}\n".encode() + b"half a line" * (number == 2))
            deadline = time.monotonic() + 60
            while saved_lines() != number and time.monotonic() < deadline:
                time.sleep(0.02)
            answered.append(len(stored("scores.jsonl")))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(command, "SAVE_EVERY", 0)
    with open(source) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        threading.Thread(target=write_and_wait, daemon=True).start()
        with pytest.raises(SystemExit) as stop:
            score(*options)
        os.close(sink)
    assert (stop.value.code, answered) == (128 + signal.SIGTERM, [1, 2])
    with open("scores.jsonl", "a") as file:
        file.write('{"line": 3, "te')  # as a kill may leave it
    score(*options, piped=TEXT[TEXT.index("naïve") :])
    assert stored("scores.jsonl") == approximately(expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("missing.log", "missing.log is not a file"),
        ("a.log --top=0", "--top must be"),
        ("a.log --output=a.log --overwrite", "also the text"),
        ("a.log --output=notes.txt", "already exists"),
        ("a.log --save_state=notes.txt", "is not a state"),
        ("a.log --load_state=missing", "--load_state missing is not a file"),
        ("a.log --load_state=notes.txt", "damaged"),
        ("a.log --load_state=other", "other weights"),
        ("a.log --text_encoding=nonsense", "nonsense"),
    ],
)
def test_a_mistake_is_refused_and_loses_nothing(options, cause, score):
    Path("notes.txt").write_text("mine")
    score("a.log", "--save_state=other")
    save_model("model", byte_tokenizer())
    with pytest.raises(SystemExit, match=cause):
        score(*options.split())
    assert (Path("notes.txt").read_text(), Path("a.log").read_bytes()) == ("mine", TEXT.encode())


def test_the_commands_own_output_is_replaced_only_once_there_are_new_scores(score):
    for _ in range(2):
        score("a.log", "--output=scores.jsonl")
    Path("broken.gz").write_bytes(b"not gzip")
    with pytest.raises(SystemExit, match=r"broken\.gz"):
        score("broken.gz", "--output=scores.jsonl")
    assert stored("scores.jsonl") == score("a.log")
