import sys
from unittest.mock import patch

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests.ecosystem.helpers import make_text_model
from tests.model.helpers import FLAGS, HOLD, RESET, TEXT_BLOCK, assert_close, make_model, random_ids
from tricore_hf import export_onnx, quantized
from tricore_hf.block_tricore import TriCoreBlock
from tricore_hf.cli import main
from tricore_hf.decoding_tricore import flatten

pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ABLATED = dict.fromkeys(FLAGS, False)  # the quickest to trace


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
        {"num_hidden_layers": 3, "layer_decay_init": [None, -30.0, 12.0], "fixed_decay_layers": [0, 2]},
        TEXT_BLOCK | {"max_loops": 0, "enable_delta_rule": False, "tie_word_embeddings": True},
        ABLATED,
    ],
    ids=["three layers with their own decays", "the text block with one read", "all ablations"],
)
def test_decoding_in_onnxruntime_equals_torch_at_any_batch_size(settings, tmp_path):
    model = make_model(**settings)
    with torch.no_grad():
        model.model.token_roles.table[5, 1::2] = -2.5  # a trace gate of about 1e-9, which an empty trace magnifies
        first = model.model.layers[0]  # whose zeros and equal weights an optimiser would drop and merge in every layer
        first.output_norm.load_state_dict(first.input_norm.state_dict())
        first.surprise_proj.bias.zero_()
    export_onnx(model, tmp_path / "model.onnx")
    assert model.dtype == torch.float64
    for batch in (1, 3):
        start = torch.tensor([HOLD, 4, RESET, HOLD, 5, 6]).expand(batch, -1)
        assert_decodes_as(tmp_path / "model.onnx", model, torch.cat([start, random_ids(batch, 40)], 1))


def test_a_change_to_one_layer_is_exported(tmp_path):
    model = make_model(**ABLATED)
    model.model.layers[1].output_norm.register_forward_hook(lambda _, __, output: -output)
    export_onnx(model, tmp_path / "model.onnx")
    assert_decodes_as(tmp_path / "model.onnx", model, random_ids(2, 8))


def assert_is_quantised(path, model, precision, largest_share):
    """The share is of the weights' size in fp32, which an unquantised file exceeds."""
    assert path.stat().st_size < largest_share * 4 * model.num_parameters()
    rounded, ids = quantized(model, precision), random_ids(3, 40)
    expected = rounded(ids).logits
    assert (decode(path, ids)[0] - expected).norm() < 0.02 * expected.norm()
    # That error is all from the kernel's rounding of its inputs. In fp32 it gives the same result as torch.
    file = onnx.load(path)
    (body,) = (x.g for node in file.graph.node for x in node.attribute if x.name == "body")
    for attribute in (x for node in (*file.graph.node, *body.node) for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    assert_decodes_as(file.SerializeToString(), rounded, ids[:, :8])


def test_an_int8_file_has_the_weights_of_the_quantised_copy(tmp_path):
    model = make_model(hidden_size=96, enable_fast_weight=False, enable_surprise_gate=False, tie_word_embeddings=True)
    export_onnx(model, tmp_path / "model.onnx", quantize="int8")
    assert_is_quantised(tmp_path / "model.onnx", model, "int8", 0.45)


def test_the_command_traces_one_layer_and_writes_one_int4_file_with_named_tensors(tokenizer, tmp_path):
    model = make_text_model(hidden_size=128, head_dim=16, max_loops=0, fixed_decay_layers=[1], **TEXT_BLOCK)
    path = tmp_path / "out" / "model.onnx"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with patch.object(TriCoreBlock, "_gates", autospec=True, side_effect=TriCoreBlock._gates) as gates:
        main(["export", str(tmp_path), "--output", str(path), "--quantize", "int4"])
    assert {call.args[0].layer_idx for call in gates.call_args_list} == {0}
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    assert b"_tricore.py" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    shapes = {"h": ["batch", 128], "F": ["batch", 2, 16, 16], "p": ["batch", 2, 16]}
    state = {f"{name}_{layer}": shape for layer in range(2) for name, shape in shapes.items()}
    assert {x.name: x.shape for x in session.get_inputs()} == {"input_ids": ["batch", "length"], **state}
    new_state = {f"new_{name}": shape for name, shape in state.items()}
    assert {x.name: x.shape for x in session.get_outputs()} == {"logits": ["batch", 257], **new_state}
    assert_is_quantised(path, model, "int4", 0.5)


def test_a_quantised_copy_is_not_rounded_again(tmp_path):
    with pytest.raises(ValueError, match="already quantised"):
        export_onnx(quantized(make_model(hidden_size=32), "int8"), tmp_path / "model.onnx", quantize="int4")


def test_other_models_are_refused(tmp_path):
    for model in (make_model().model, GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_head=1, n_layer=1))):
        with pytest.raises(ValueError, match=f"Only a TriCoreForCausalLM .* {type(model).__name__}"):
            export_onnx(model, tmp_path / "model.onnx")


def test_a_missing_exporter_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"tricore-hf\[onnx\]"):
        export_onnx(make_model(), tmp_path / "model.onnx")
