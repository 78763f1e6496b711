import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.model.helpers import assert_close, assert_equal, make_model, random_ids
from tricore_hf import TriCoreStream

peft = pytest.importorskip("peft")

WIDE_LAYERS = ["surprise_proj", "address_proj", "out_proj", "mlp.up", "mlp.down"]
GATE_LAYERS = ["write_gate.up", "write_gate.down", "trace_gate.up", "trace_gate.down", "gate_offset_proj", "router"]


def train(model, ids, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
    model.eval()


@pytest.mark.parametrize(
    ("targets", "adapted"), [(WIDE_LAYERS, WIDE_LAYERS), ("all-linear", WIDE_LAYERS + GATE_LAYERS)], ids=["wide", "all"]
)
def test_lora_trains_reloads_and_merges(targets, adapted, tmp_path):
    original, ids = make_model(), random_ids(2, 12)
    original.save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets))
    train(model, ids, ids)
    assert model(ids, labels=ids).loss < original(ids, labels=ids).loss
    logits, beams = model(ids).logits, model.generate(ids, max_new_tokens=4, num_beams=2)
    assert_close(TriCoreStream(model).feed(ids), logits[:, -1])
    with model.disable_adapter():
        assert_close(model(ids).logits, original(ids).logits)

    model.save_pretrained(tmp_path / "adapter")
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(ids).logits, logits)

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(ids).logits, logits)
    assert_equal(merged.generate(ids, max_new_tokens=4, num_beams=2), beams)
    changed = {name for name, x in merged.named_parameters() if not torch.equal(x, original.get_parameter(name))}
    assert changed == {f"model.layers.{i}.{name}.weight" for i in range(2) for name in adapted}


def test_a_classifiers_adapter_keeps_the_new_head(tmp_path):
    make_model().save_pretrained(tmp_path / "base")
    base, ids = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base"), random_ids(2, 6)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    train(model, ids, torch.tensor([0, 1]))
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter")
    assert_close(loaded(ids).logits, model(ids).logits)
