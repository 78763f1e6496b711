"""Held-out text is neither trained on nor seen by a learned tokenizer."""

import random
import string

import pytest
from transformers import AutoTokenizer

from tests.data.test_corpus import as_csv, as_jsonl, write
from tests.data.test_corpus_tokens import fixed_tokenizer
from tricore_hf.data.corpus.vocabulary import _even_sample
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source

_RANDOM = random.Random(0)
WORDS = ["".join(_RANDOM.choices(string.ascii_lowercase, k=_RANDOM.randint(2, 8))) for _ in range(800)]


def sentences(count, seed=0, words=9):
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS, k=words)) + "." for _ in range(count)]


def prose(count, seed=0):
    return "".join(" ".join(sentences(5, f"{seed} {i}")) + "\n" for i in range(count // 5))


def log(count, line):
    draw = random.Random(1)
    return "".join(line(i, draw) + "\n" for i in range(count))


BOOK, OTHER = prose(1500), prose(200, seed=1)
SHORT_ROWS = sentences(2000, words=3)
LICENCE = " ".join(sentences(30, seed=2))
EVENTS = ["INFO worker started", "INFO health check passed", "WARN queue is long", "ERROR lost the connection"]


@pytest.fixture
def load(tmp_path):
    def load(text, held_out=None, names=("a.txt", "b.txt"), **options):
        other = held_out and str(write(tmp_path / names[1], held_out))
        return load_source(Recipe(text=str(write(tmp_path / names[0], text)), validation_text=other, **options))

    return load


@pytest.mark.parametrize("is_bpe", [False, True], ids=["bytes", "bpe"])
@pytest.mark.parametrize(
    ("text", "held_out", "names"),
    [
        (BOOK, BOOK, ("a.txt", "b.txt.gz")),
        ("some text\n" * 50, "some text\n" * 50, ("a.txt", "b.txt")),
        (BOOK, "A new preface.\n" + BOOK[7001:9000], ("a.txt", "b.txt")),
        (BOOK, OTHER[:3000] + BOOK[50_000:57_000], ("a.txt", "b.txt")),
        (as_jsonl(SHORT_ROWS), as_csv(random.Random(0).sample(SHORT_ROWS, 200)), ("a.jsonl", "b.csv")),
        (as_jsonl(SHORT_ROWS), "\n".join(sorted(SHORT_ROWS[:200])), ("a.jsonl", "b.txt")),
        (BOOK * 2, None, ("a.txt",)),
        (BOOK[:2500] * 2, None, ("a.txt",)),
        (OTHER * 30, None, ("a.txt",)),
        (OTHER[:4000] * 50, None, ("a.txt",)),
    ],
    ids=["copy", "pattern-copy", "excerpt", "mostly", "shuffled", "sorted", "twice", "short-twice", "30", "50"],
)
def test_a_copy_is_refused(load, tmp_path, text, held_out, names, is_bpe):
    with pytest.raises(ValueError, match=r"overlaps the training text: about \d+% .* verbatim copy.*--validation_text"):
        load(text, held_out, names, tokenizer=fixed_tokenizer(tmp_path / "tokenizer") if is_bpe else None)


@pytest.mark.parametrize(
    "text",
    [
        BOOK,
        log(5000, lambda i, draw: f"12:{i // 60 % 60:02}:{i % 60:02} {draw.choice(EVENTS)}"),
        log(20_000, lambda _, draw: draw.choice(EVENTS)),
        log(20_000, lambda _, draw: draw.choices(EVENTS, [100, 1, 1, 1])[0]),
        log(5000, lambda _, draw: f"INFO user {draw.randrange(4000)} logged in from the usual place"),
        log(5000, lambda i, _: f"GET /page/{i % 200} 200 OK"),
        log(300, lambda i, _: f"{LICENCE}\n{sentences(1, i, 30)[0]}"),
        log(600, lambda _, draw: draw.choice([LICENCE[:70], LICENCE[70:140]])),
        "The same line again.\n" * 5000,
    ],
    ids=["prose", "timed", "four-events", "skewed", "users", "cycle", "boilerplate", "small", "one-line"],
)
def test_repetitive_text_is_no_copy(load, text):
    assert load(text).account["copied_share"] < 0.1


def test_a_lesser_overlap_is_measured_and_told(load):
    source = load(BOOK, OTHER[:8000] + BOOK[:2000])
    assert source.account["copied_share"] == pytest.approx(0.2, abs=0.03)
    assert "of the held-out text is also in the training text" in source.describe()


def test_a_held_out_file_inside_the_text_is_refused(tmp_path):
    write(tmp_path / "a.txt", "some text\n" * 50)
    held_out = write(tmp_path / "held_out.txt", "more text\n" * 50)
    for text in (tmp_path, held_out):
        with pytest.raises(ValueError, match="overlaps the training text"):
            load_source(Recipe(text=str(text), validation_text=str(held_out)))


def test_the_held_out_part_may_be_shorter_than_the_context(load):
    assert len(load(BOOK[:999], context=256).splits["test"]) == 100
    with pytest.raises(ValueError, match=r"900 tokens to train on.*--context 450"):
        load(BOOK[:999], context=900)


def test_a_learned_tokenizer_has_its_ids_and_spells_any_text(load, tmp_path):
    source = load(BOOK, train_tokenizer=1000)
    source.tokenizer.save_pretrained(tmp_path / "saved")
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path / "saved"), "  Don’t ÿ\t日本語 🙂 1234 .\r\n\n"
    assert len(tokenizer) == source.vocab_size == 1000
    assert len({tokenizer.eos_token_id, tokenizer.pad_token_id, None}) == 3
    assert tokenizer.decode(tokenizer(text).input_ids) == text
    ids = [x for name in ("train", "test") for x in source.splits[name].read()["id"].tolist()]
    assert ids == tokenizer(BOOK).input_ids
    assert len(ids) < len(BOOK) / 2


def test_a_tokenizer_is_learned_alike_without_the_cache(load, tmp_path, monkeypatch):
    first = load(BOOK, train_tokenizer=600)
    monkeypatch.setenv("TRICORE_CACHE", str(tmp_path / "another"))
    second = load(BOOK, train_tokenizer=600)
    assert (first.tokenizer.get_vocab(), first.fingerprint) == (second.tokenizer.get_vocab(), second.fingerprint)
    monkeypatch.setattr("tricore_hf.data.corpus.vocabulary._learn", None)
    assert load(BOOK, train_tokenizer=600).fingerprint == first.fingerprint


@pytest.mark.parametrize("where", ["end", "limited end", "file"])
def test_a_tokenizer_learns_nothing_from_the_held_out_text(load, where):
    """Only the held-out text has capitals. The training part ends in a word that no other part has."""
    training, held_out = BOOK[:8900] + " 77" * 33 + "\n", OTHER[:999].upper() + "\n"
    if where == "file":
        source = load(training, held_out, train_tokenizer=2000)
    else:
        limit = 10_001 if where == "limited end" else None
        text = training + held_out + (OTHER[1000:1500].upper() if limit else "")
        source = load(text, train_tokenizer=2000, text_max_tokens=limit)
    learned = [source.tokenizer.decode([i], skip_special_tokens=True) for i in range(source.vocab_size)]
    assert "77" in learned
    assert not [x for x in learned if len(x) > 1 and x != x.lower()]
    assert not any(map(str.islower, source.tokenizer.decode(source.splits["test"].read()["id"].tolist())))


def test_a_text_with_too_few_words_says_so(load):
    source = load("a few words\n" * 500, train_tokenizer=1000)
    assert source.vocab_size == len(source.tokenizer) < 300
    assert "too few different words for 1,000" in source.describe()


def test_the_sample_of_a_large_text_is_bounded_and_even():
    sample = _even_sample(([f"{i:06}" * 10] for i in range(20_000)), 50_000, 0.5, None)
    numbers = [int(x[:6]) for x in sample]
    assert numbers == list(range(0, 10_000, numbers[1]))
    assert 50_000 / 16 < sum(map(len, sample)) < 50_000


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"train_tokenizer": 257}, "from 258"), ({"train_tokenizer": 300, "tokenizer": "a"}, "not both")],
)
def test_impossible_tokenizers_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Recipe(text="unused", **options)
