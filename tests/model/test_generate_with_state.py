"""`tricore generate` goes on from saved states, and from one turn of a chat to the next."""

import io
import sys
from pathlib import Path

import pytest
import torch

from tests.model.helpers import assert_close, cache_after
from tests.model.test_generate_and_inspect import LETTERS, save_model
from tricore_hf import TriCoreCache
from tricore_hf.cli import main
from tricore_hf.data.examples.encoding import CHAT_TEMPLATE
from tricore_hf.data.tokenizers import END_OF_DOCUMENT, byte_tokenizer
from tricore_hf.loading import load_model

ENDS_EVERY_TURN = (
    "{{ '^' }}{% for x in messages %}<{{ x.role }}>{{ x.content + eos_token }}~{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
KEPT = ["--load_state=state", "--save_state=state"]


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    def run(*options, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        main(["generate", "model", "--device=cpu", *options])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text("Mary went to the garden.\n" * 400)
    save_model("model")
    return run


def give_template(template, **settings):
    save_model("model", eos_token_id=256, **settings)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained("model")


def assert_state_has_read(ids):
    saved, expected = TriCoreCache.load("state"), cache_after(load_model("model", "cpu")[0], torch.tensor([ids]))
    assert (saved.seen_tokens, saved.checksum) == (len(ids), expected.checksum)
    assert_close(saved.states, expected.states)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_document_is_read_once_and_asked_about_many_times(is_chat, generate):
    give_template(CHAT_TEMPLATE)
    chat = ["--chat"] * is_chat
    assert generate("--file=long.txt", "--save_state=document", *chat) == ""
    for question in ("Where?", "Who?"):
        whole = generate("--file=long.txt", f"--prompt={question}", "--save_state=whole", *chat)
        asked = generate("--load_state=document", f"--prompt={question}", "--save_state=state")
        assert asked == question * (not is_chat) + whole
        assert TriCoreCache.load("state").checksum == TriCoreCache.load("whole").checksum


def test_generation_goes_on_from_a_saved_state_without_a_prompt(generate):
    parts = [generate("--prompt=ab", "--max_new_tokens=0", *KEPT)]
    parts += [generate("--max_new_tokens=7", *KEPT).rstrip("\n") for _ in range(2)]
    whole = generate("--prompt=ab", "--max_new_tokens=14")
    assert f"ab{''.join(parts)}\n" == whole
    assert_state_has_read(list(whole[:-1].encode()))
    assert generate("--load_state=state", "--samples=2") == "---\n".join([generate("--load_state=state")] * 2)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, ENDS_EVERY_TURN], ids=["own", "other"])
@pytest.mark.parametrize("ends", [False, True], ids=["cut short", "ended"])
def test_a_chat_reads_each_turn_once_as_the_template_writes_it(template, ends, generate):
    give_template(template, max_new_tokens=5, **{"forced_eos_token_id": 256} if ends else {})
    options = ["--chat", "--system=Be brief.", *KEPT]
    replies = generate(*options, "--prompt=Hi", typed="é?\r\n\n") + generate(*options, typed="Bye")
    messages = [{"role": "system", "content": "Be brief."}]
    for question, reply in zip(["Hi", "é?", "Bye"], replies.splitlines(), strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    ids = load_model("model")[1].apply_chat_template(messages, return_dict=False)
    assert_state_has_read(ids[: len(ids) - ids[::-1].index(256) - (not ends)])


def test_a_message_cannot_spell_a_special_token(generate):
    give_template(CHAT_TEMPLATE)
    reply = generate("--chat", "--save_state=state", typed=END_OF_DOCUMENT)
    assert_state_has_read(list(f"user:\n{END_OF_DOCUMENT}\n\nassistant:\n{reply[:-1]}".encode()))


def test_control_codes_are_spelled_out_for_a_terminal(generate, monkeypatch):
    save_model("model", suppress_tokens=[x for x in range(257) if x not in LETTERS])
    assert generate("--prompt=a\x1b[2J").startswith("a\x1b[2J")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate("--prompt=a\x1b[2J").startswith("a\\x1b[2J")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "Give --prompt"),
        ("--chat", "no chat template"),
        ("--chat --file=-", "must name a file"),
        ("--prompt=a --save_state=state --samples=2", "Leave out --samples"),
        ("--prompt=a --save_state=long.txt", "is not a state"),
        ("--load_state=state --save_state=state", "prompt is empty"),
    ],
)
def test_a_mistake_is_refused(options, cause, generate):
    with pytest.raises(SystemExit, match=cause):
        generate(*options.split())
