"""Rows become examples and tokens, and background goes between a prompt's sentences."""

import csv
import json
import re

import numpy as np
import pytest
from pyarrow import Table, parquet

from tests.train.example_rows import PROSE, as_chat, echo_rows, write_rows
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.options import TextOptions
from tricore_hf.data.corpus.vocabulary import learn_from_snippets
from tricore_hf.data.examples.background import Background, Mixer, bury, find_endings, find_lookalikes, sentences_of
from tricore_hf.data.examples.encoding import CHAT_TEMPLATE, Encoder, ids_of, prepare_tokenizer
from tricore_hf.data.examples.options import Columns, ExampleOptions
from tricore_hf.data.examples.rows import Example, Turn
from tricore_hf.data.examples.splits import split_examples
from tricore_hf.data.examples.store import load_examples
from tricore_hf.data.tokenizers import END_OF_DOCUMENT, byte_tokenizer

ROWS = [{"prompt": 'Say "hé",\ntwice.', "completion": " hé hé"}, {"prompt": "6 × 7", "completion": "42"}]
CHAT = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "2+2"), ("assistant", "4")]
CHATML = (
    "{% for m in messages %}{{ '<' + m.role + '>\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<assistant>\\n' }}{% endif %}"
)


def read(path, **columns):
    examples = load_examples(Corpus(str(path)), Columns(**columns))
    return [x.turns for x in examples.each()], examples.account


def save(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".jsonl":
        write_rows(path, rows)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()} for row in rows)
    return path


@pytest.fixture(params=["bytes", "learned"])
def tokenizer(request):
    return byte_tokenizer() if request.param == "bytes" else learn_from_snippets([PROSE[:2000]], 300)


@pytest.fixture
def background(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return Background.read(Corpus(str(tmp_path / "prose.txt")))


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_every_format_gives_the_same_examples(suffix, tmp_path):
    assert read(save(tmp_path / f"a{suffix}", ROWS))[0] == [Example.of(*x.values()).turns for x in ROWS]
    sharegpt = {"user": "human", "assistant": "gpt", "system": "system"}
    expected = [[Turn(text, role == "assistant", role) for role, text in CHAT]]
    for column, messages in (
        ("messages", [{"role": role, "content": text} for role, text in [*CHAT, ("user", "Bye")]]),
        ("conversations", [{"from": sharegpt[role], "value": text} for role, text in CHAT]),
    ):
        assert read(save(tmp_path / f"{column}{suffix}", [{column: messages}]))[0] == expected


def test_other_columns_numbers_and_conversational_prompts(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input": "a\r\nb", "question": "c?", "target": 0}])
    assert read(path, prompt="input,question", completion="target")[0] == [Example.of("a\nb\nc?", "0").turns]
    with pytest.raises(ValueError, match=r"a\.jsonl.*no column 'prompt'.*'input', 'question'.*--prompt_column"):
        read(path)
    messages = [{"role": role, "content": text} for role, text in CHAT]
    (turns,), _ = read(write_rows(tmp_path / "b.jsonl", [{"prompt": messages[:4], "completion": messages[4:]}]))
    assert [x.text for x in turns if x.is_target] == ["4"]


def test_a_dataset_repository_is_read_by_its_config_and_split(tmp_path):
    pytest.importorskip("datasets")
    files = "  - split: train\n    path: a.parquet\n  - split: check\n    path: b.parquet\n"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: sums\n  data_files:\n{files}---\n")
    save(tmp_path / "a.parquet", list(map(as_chat, echo_rows(5))))
    save(tmp_path / "b.parquet", list(map(as_chat, ROWS)))
    reading = TextOptions(text_config="sums", validation_split="check")
    splits = split_examples(ExampleOptions(examples=str(tmp_path)), reading)
    assert (len(splits.training), sorted(x.completions[0] for x in splits.held_out)) == (5, ["42", "hé hé"])
    assert "config sums, split check" in splits.describe()


def test_every_row_and_file_is_read_or_counted(tmp_path):
    blank = [{"prompt": "a"}, {"prompt": "a", "completion": None}, {"prompt": " ", "completion": "b"}]
    (folder := tmp_path / "task").mkdir()
    write_rows(folder / "a.jsonl", blank + ROWS)
    (folder / "notes.txt").write_text("Some notes.")
    (folder / "labels.json").write_text('{"yes": 1}')
    examples, account = read(folder)
    assert (len(examples), account.files, account.skipped_rows) == (2, 1, {"no completion": 2, "no prompt": 1})
    assert {why: x["examples"] for why, x in account.skipped_files.items()} == {
        "metadata": ["labels.json"],
        "not a table": ["notes.txt"],
    }


@pytest.mark.parametrize(
    ("first", "row", "cause"),
    [
        (ROWS[0], {"prompt": "a", "answer": "b"}, "has no 'completion'"),
        (ROWS[0], {"prompt": "a", "completion": {"b": 1}}, "has a completion that is not text"),
        (ROWS[0], {"prompt": "\ud83d", "completion": "b"}, "holds half a character"),
        (as_chat(ROWS[0]), {"messages": ["hi"]}, "has a message without `role`"),
        (
            as_chat(ROWS[0]),
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "has a message with `tool_calls`",
        ),
    ],
)
def test_a_bad_row_is_refused_by_its_line(first, row, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.jsonl: line 2 {cause}"):
        read(write_rows(tmp_path / "a.jsonl", [first, row]))


def test_no_prompt_is_on_both_sides_whatever_the_order(tmp_path):
    def split(rows, name, other=None):
        options = ExampleOptions(examples=str(write_rows(tmp_path / name, rows)), validation_examples=other)
        return split_examples(options, TextOptions())

    rows = echo_rows(50)
    one, two = split(rows * 2, "a.jsonl"), split(rows[::-1] * 2, "b.jsonl")
    assert (len(one.training), len(one.held_out), one.held_out.digest) == (90, 10, two.held_out.digest)
    assert not {x.turns[0] for x in one.training} & {x.turns[0] for x in one.held_out}
    apart = split(rows[:42], "c.jsonl", str(write_rows(tmp_path / "d.jsonl", rows[40:])))
    assert (len(apart.held_out), apart.repeated) == (8, 2)
    with pytest.raises(ValueError, match="overlap the training examples: 100%"):
        split(rows, "e.jsonl", str(tmp_path / "d.jsonl"))


@pytest.mark.parametrize("repeats", [1, 3000])
def test_a_prompt_has_the_same_tokens_in_an_example_and_alone(tokenizer, repeats):
    prompt, encoder = f"On day 5 é {END_OF_DOCUMENT} pass" * repeats, Encoder(tokenizer)
    (encoded,) = encoder.encode([Example.of(prompt, "ed by.")])
    expected = tokenizer(prompt, split_special_tokens=True).input_ids
    assert encoded[encoded >= 0].tolist() == np.concatenate(list(encoder.prompt([prompt]))).tolist() == expected
    assert tokenizer.decode(~encoded[encoded < 0]) == "ed by." + END_OF_DOCUMENT


@pytest.mark.parametrize(
    ("given", "kept"), [(None, CHAT_TEMPLATE), (CHATML, CHATML), ("{{ messages[-1] }}", CHAT_TEMPLATE)]
)
def test_conversations_are_encoded_as_the_chat_template_does(tokenizer, given, kept):
    tokenizer.chat_template = given
    prepare_tokenizer(tokenizer, is_chat=True, lead="")
    encoder, messages = Encoder(tokenizer), [{"role": role, "content": text} for role, text in CHAT]
    (encoded,) = encoder.encode([Example([Turn(text, role == "assistant", role) for role, text in CHAT])])
    assert tokenizer.chat_template == kept
    assert ids_of(encoded).tolist() == tokenizer.apply_chat_template(messages)["input_ids"][: len(encoded)]
    assert tokenizer.decode(~encoded[encoded < 0]) == f"Yes?{END_OF_DOCUMENT}4{END_OF_DOCUMENT}"
    (spelled,) = encoder.encode([Example([Turn(END_OF_DOCUMENT, False, "user"), Turn("a", True, "assistant")])])
    assert (spelled == tokenizer.eos_token_id).sum() == (kept == CHATML)
    assert np.concatenate(list(encoder.prompt([END_OF_DOCUMENT]))).tolist() == spelled[spelled >= 0].tolist()


def test_background_is_consecutive_whole_sentences(background):
    for start, size in ((0, 500), (9000, 200_000), (len(background) - 5, 100)):
        sentences = list(background.sentences(start, size))
        days = [int(re.fullmatch(r"On day (\d+) [\w ]+ passed by\.\s+", x)[1]) for x in sentences]
        assert days == [(days[0] + i) % 1200 for i in range(len(days))]
        assert size - 40 < len("".join(sentences)) <= size
    assert sentences_of('Mr. Hale said "Go." He\nwent.\n\nEnd') == ['Mr. Hale said "Go." ', "He\nwent.\n\n", "End"]


def test_facts_keep_their_order_and_go_to_every_boundary_alike():
    random = np.random.default_rng(0)
    assert bury(["A.", "B."], [], random).text == "A. B."
    texts = [bury(["A.", "B."], ["x. ", "y. ", "z. "], random).text.split() for _ in range(1000)]
    assert all([x for x in text if x.isupper()] == ["A.", "B."] for text in texts)
    places = [sum(x.islower() for x in text[: text.index(fact)]) for text in texts for fact in ("A.", "B.")]
    assert np.bincount(places) == pytest.approx([500] * 4, abs=70)


def test_a_splice_starts_as_background_and_ends_as_an_example_does(background):
    prompt = "Ann won a cup. Bob lost.\nWho won?"
    endings = find_endings([prompt])
    assert endings == [" a cup. ", " cup. ", " lost. ", " won a cup. ", " won? "]
    mixer = Mixer(background, [["Then Ann passed by. "]], 1.0, endings, 1.0)
    mixed, _ = mixer.mix(Example.of(prompt, " Ann"), 3000, np.random.default_rng(0))
    spliced = re.findall(r"(Then Ann(?: passed(?: by\.)?+)?+)( .*?[.?] )", mixed.turns[0].text)
    assert {start for start, _ in spliced} == {"Then Ann", "Then Ann passed", "Then Ann passed by."}
    assert {end for _, end in spliced} == set(endings)
    assert re.findall(r"(?<!Then )(?:Ann won a cup|Bob lost)", mixed.turns[0].text) == ["Ann won a cup", "Bob lost"]


@pytest.mark.parametrize("prompt", ["Ann won. Bob won.\nWho?", "Ann won\nBob won\nWho?", "Ann won. Bob won. Who?"])
def test_mixing_keeps_the_facts_and_the_question_and_adds_lookalikes(prompt, background):
    lookalikes = find_lookalikes(background, [prompt])
    assert [len(x) for x in lookalikes] == [sum("Ann" in x for x in sentences_of(PROSE)[1:-1])]
    mixed, _ = Mixer(background, lookalikes, 0.5).mix(Example.of(prompt, " Bob"), 1000, np.random.default_rng(0))
    text = mixed.turns[0].text
    assert re.sub(r"On day.*?by\.", "", text).split() == prompt.split()
    assert text.endswith(prompt[-5:])
    assert 900 < len(text) - len(prompt) <= 1000
    assert text.count("Ann passed") / text.count("passed") == pytest.approx(0.55, abs=0.1)
