import sys

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests.ecosystem.helpers import make_text_model
from tests.model.helpers import FLAGS, HOLD, RESET, TEXT_BLOCK, assert_close, make_model, random_ids
from tricore_hf import export_onnx
from tricore_hf.cli import main
from tricore_hf.decoding_tricore import flatten

pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def decode(path, ids, lengths=1):
    """The logits after each call, and the last state."""
    session = onnxruntime.InferenceSession(path)
    state = {x.name: torch.zeros(len(ids), *x.shape[1:]).numpy() for x in session.get_inputs()[1:]}
    all_logits = []
    for token in ids.split(lengths, 1):
        logits, *new_state = session.run(None, {"input_ids": token.numpy(), **state})
        state = dict(zip(state, new_state, strict=True))
        all_logits.append(torch.from_numpy(logits))
    return torch.stack(all_logits, 1), [torch.from_numpy(x) for x in state.values()]


def assert_decodes_as(path, model, ids):
    output = model.float()(ids)
    assert_close(decode(path, ids), (output.logits, flatten(output.past_key_values.states)))
    prompt_then_token = decode(path, ids, [ids.shape[1] - 1, 1])
    assert_close(prompt_then_token, (output.logits[:, -2:], flatten(output.past_key_values.states)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        TEXT_BLOCK | {"max_loops": 0, "num_hidden_layers": 1, "enable_delta_rule": False, "tie_word_embeddings": True},
        dict.fromkeys(FLAGS, False),
    ],
    ids=["two layers", "the text block with one read", "all ablations"],
)
def test_decoding_in_onnxruntime_equals_torch_at_any_batch_size(settings, tmp_path):
    model = make_model(**settings)
    with torch.no_grad():
        model.model.token_roles.table[5, 1::2] = -2.5  # a trace gate of about 1e-9, which an empty trace magnifies
    export_onnx(model, tmp_path / "model.onnx")
    assert model.dtype == torch.float64
    for batch in (1, 3):
        start = torch.tensor([HOLD, 4, RESET, HOLD, 5, 6]).expand(batch, -1)
        assert_decodes_as(tmp_path / "model.onnx", model, torch.cat([start, random_ids(batch, 40)], 1))


def test_the_command_writes_one_file_with_named_tensors(tokenizer, tmp_path):
    model, path = make_text_model(num_hidden_layers=1), tmp_path / "out" / "model.onnx"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    main(["export", str(tmp_path), "--output", str(path)])
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    assert b"_tricore.py" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    state = {"h_0": ["batch", 10], "F_0": ["batch", 2, 5, 5], "p_0": ["batch", 2, 5]}
    assert {x.name: x.shape for x in session.get_inputs()} == {"input_ids": ["batch", "length"], **state}
    new_state = {f"new_{name}": shape for name, shape in state.items()}
    assert {x.name: x.shape for x in session.get_outputs()} == {"logits": ["batch", 257], **new_state}
    assert_decodes_as(path, model, random_ids(2, 8))


def test_other_models_are_refused(tmp_path):
    for model in (make_model().model, GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_head=1, n_layer=1))):
        with pytest.raises(ValueError, match=f"Only a TriCoreForCausalLM .* {type(model).__name__}"):
            export_onnx(model, tmp_path / "model.onnx")


def test_a_missing_exporter_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"tricore-hf\[onnx\]"):
        export_onnx(make_model(), tmp_path / "model.onnx")
