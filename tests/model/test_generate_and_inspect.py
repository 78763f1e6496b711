"""`tricore generate` prints what `model.generate` gives, and `tricore inspect` reads any length."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.model.helpers import NO_ROLES, assert_close, make_model
from tricore_hf import TriCoreModel, continuation
from tricore_hf.cli import main
from tricore_hf.commands import inspect
from tricore_hf.data.tokenizers import byte_tokenizer

PROMPT, LETTERS = "ab", list(b"abcdefgh")
SAMPLING = {"do_sample": True, "temperature": 3.0}
SETTINGS = [
    {},
    SAMPLING,
    SAMPLING | {"top_k": 0, "top_p": 0.7},
    SAMPLING | {"eos_token_id": LETTERS[2:5]},
    SAMPLING | {"eos_token_id": LETTERS[2:5], "num_return_sequences": 3},
    SAMPLING | {"eos_token_id": LETTERS[2:5], "num_return_sequences": 3, "min_new_tokens": 4},
    SAMPLING | {"min_p": 0.5},
    SAMPLING | {"stop_strings": ["c", "d"]},
    {"repetition_penalty": 5.0},
    {"no_repeat_ngram_size": 1},
    {"bad_words_ids": [[x] for x in LETTERS]},
    {"forced_eos_token_id": 90},
    {"num_beams": 3},
    {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True},
    {"max_new_tokens": None, "max_length": 7},
]


@torch.no_grad()
def save_model(folder, **settings):
    """A model of bytes that prefers a few letters, and otherwise writes printable ASCII."""
    model = make_model(dtype=torch.float32, vocab_size=257, num_hidden_layers=1, **NO_ROLES)
    model.model.norm.weight[0], model.model.norm.bias[0] = 0, 1
    model.lm_head.weight[:, 0] = -99
    model.lm_head.weight[33:127, 0], model.lm_head.weight[LETTERS, 0] = 0, 5
    model.generation_config.update(**{"max_new_tokens": 30, "pad_token_id": 256} | settings)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def from_generate(folder, **settings):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), byte_tokenizer()
    torch.manual_seed(3)
    ids = torch.tensor([list(PROMPT.encode())])
    rows = model.generate(ids, tokenizer=tokenizer, return_dict_in_generate=False, **settings)
    return "\n---\n".join(tokenizer.batch_decode(rows, skip_special_tokens=True)) + "\n"


def from_the_command(capsys, folder, *options):
    main(["generate", folder, "--prompt", PROMPT, "--seed=3", "--device=cpu", *options])
    return capsys.readouterr().out


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda x: ",".join(x))
def test_every_setting_of_the_checkpoint_holds(settings, tmp_path, capsys):
    folder = save_model(tmp_path, **settings)
    assert from_the_command(capsys, folder) == from_generate(folder)


@pytest.mark.parametrize("stored", [{}, {"repetition_penalty": 2.0}, {"num_beams": 2}], ids=str)
def test_options_override_the_checkpoint(stored, tmp_path, capsys):
    folder = save_model(tmp_path, **stored)
    printed = from_the_command(capsys, folder, "--temperature=2", "--top_k=5", "--max_new_tokens=6", "--samples=2")
    settings = {"temperature": 2.0, "top_k": 5, "max_new_tokens": 6, "num_return_sequences": 2}
    assert printed == from_generate(folder, do_sample=True, **settings)


def test_plain_sampling_runs_on_the_stream(tmp_path, capsys, monkeypatch):
    folder = save_model(tmp_path, eos_token_id=[10, 256], **SAMPLING)
    monkeypatch.setattr("transformers.GenerationMixin.generate", None)
    assert len(from_the_command(capsys, folder)) == len(PROMPT) + 31


@pytest.mark.parametrize(
    "option", [f"samples={10**12}", "samples=0", "temperature=-1", "temperature=.nan", "top_p=2", f"seed={10**30}"]
)
def test_an_impossible_option_is_refused_before_the_model_is_loaded(option):
    with pytest.raises(SystemExit, match=f"--{option.partition('=')[0]} must be"):
        main(["generate", "no/such/folder", "--prompt=a", f"--{option}"])


def test_more_samples_than_memory_or_beams_allow_are_refused(tmp_path, capsys, monkeypatch):
    with pytest.raises(SystemExit, match="--samples must be at most 2"):
        from_the_command(capsys, save_model(tmp_path, num_beams=2), "--samples=3")
    memory = continuation.psutil.virtual_memory()._replace(available=2**20)
    monkeypatch.setattr(continuation.psutil, "virtual_memory", lambda: memory)
    with pytest.raises(SystemExit, match="--samples 1000 would not fit"):
        from_the_command(capsys, save_model(tmp_path), "--samples=1000")


def test_inspect_draws_the_end_of_a_long_input_that_it_reads_in_pieces(tmp_path, monkeypatch):
    folder, text, lengths, drawn = save_model(tmp_path), "abcdefg" * 700, [], []
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([list(text.encode())]), output_gates=True)
    embed, draw = TriCoreModel._embed, inspect.draw_gates
    monkeypatch.setattr(TriCoreModel, "_embed", lambda *given: lengths.append(given[1].shape[1]) or embed(*given))
    monkeypatch.setattr(inspect, "draw_gates", lambda *given: drawn.extend(given) or draw(*given))
    monkeypatch.setattr(inspect, "MAX_TOKENS", 5)
    main(["inspect", folder, "--prompt", text, "--output", str(tmp_path / "gates"), "--device=cpu"])
    assert max(lengths) == 1024
    assert drawn[0] == list("cdefg")
    assert_close(list(drawn[1]), [x[:, -5:] for x in expected.gates[0]])
    assert drawn[2].endswith("the last 5 of 4,900 tokens")


def test_inspect_keeps_a_file_that_it_did_not_write(tmp_path):
    (picture := tmp_path / "mine.png").write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["inspect", save_model(tmp_path), "--prompt=a", "--output", str(picture)])
    assert picture.read_text() == "mine"
