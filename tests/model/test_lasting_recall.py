"""The write gate that closes exactly, its penalty, and the decay of each layer."""

import copy

import pytest
import torch
from transformers import Trainer, TrainingArguments

from tests.ecosystem.helpers import after_one_step, training_settings
from tests.model.helpers import (
    NO_ROLES,
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_backend_model,
    make_config,
    make_model,
    random_ids,
)
from tricore_hf import TriCoreForCausalLM, TriCoreForSequenceClassification

PENALTY = 0.5
# The ids of each document, and how many of the last ones are labels.
DOCUMENTS = [([2, 3, 4, 5, 6, 7, 8], 1), ([9, 10, 11], 2), ([12, 2, 4, 6, 8], 4), ([3, 5], 1)]


def labels_of(ids, count):
    return [-100] * (len(ids) - count) + ids[-count:]


def padded(documents):
    width = max(len(ids) for ids, _ in documents)
    rows = [(ids, [1] * len(ids), labels_of(ids, count)) for ids, count in documents]
    columns = zip(("input_ids", "attention_mask", "labels"), zip(*rows, strict=True), (0, 0, -100), strict=True)
    return {name: torch.tensor([x + [pad] * (width - len(x)) for x in values]) for name, values, pad in columns}


def loss_of_documents_alone(model):
    total = 0
    for ids, count in DOCUMENTS:
        output = model(torch.tensor([ids]), output_gates=True)
        log_probs = output.logits[0, -count - 1 : -1].log_softmax(-1)
        total -= log_probs[range(count), ids[-count:]].sum()
        total += count * PENALTY * torch.stack([x.write for x in output.gates]).mean()
    return total / sum(count for _, count in DOCUMENTS)


def test_a_closed_gate_leaves_the_memory_as_it_was_and_can_learn_to_open(device):
    model = make_backend_model(device, **NO_ROLES, fast_decay_init=200, write_threshold=0.05)
    block, ids = model.model.layers[0], random_ids(2, 70, device)
    cache = cache_after(model, ids)
    before = cache.states[0].F
    with torch.no_grad():
        block.write_gate.down.bias.fill_(-12)
    output = model(ids, labels=ids, past_key_values=cache, output_gates=True)
    assert not output.gates[0].write.any()
    assert_equal(cache.states[0].F, before)
    assert gradients(model, output.loss)["model.layers.0.write_gate.down.bias"].all()


def test_the_threshold_changes_only_low_gates_and_no_gates_gradient():
    plain, ids = make_model(**NO_ROLES, num_hidden_layers=1), random_ids(2, 30)
    closing = copy.deepcopy(plain)
    soft = plain(ids, output_gates=True).gates[0].write
    closing.config.write_threshold = threshold = soft.median().item()
    hard = closing(ids, output_gates=True).gates[0].write
    assert_equal(hard, torch.where(soft < threshold, 0, soft))
    assert_equal(gradients(closing, hard.sum()), gradients(plain, soft.sum()))


@pytest.mark.parametrize("layout", ["padded", "packed", "accumulated", "checkpointed", "reentrant"])
def test_the_penalty_is_that_of_each_document_alone(layout):
    model = make_model(write_penalty=PENALTY, write_threshold=0.6).train()
    expected = loss_of_documents_alone(model)
    expected_gradients = gradients(model, expected)
    if layout in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": layout == "reentrant"})
    if layout == "packed":
        rows = [(ids, range(len(ids)), labels_of(ids, count)) for ids, count in DOCUMENTS]
        ids, positions, labels = (torch.tensor([[x for row in part for x in row]]) for part in zip(*rows, strict=True))
        loss = model(ids, position_ids=positions, labels=labels).loss
    elif layout == "accumulated":
        loss = sum(model(**padded(part), num_items_in_batch=8).loss for part in (DOCUMENTS[:1], DOCUMENTS[1:]))
    else:
        loss = model(**padded(DOCUMENTS), use_cache=False).loss
    assert_close(loss.double(), expected, torch.float32)
    assert_close(gradients(model, loss), expected_gradients, torch.float32)


def test_trainer_accumulates_the_penalty_and_leaves_it_out_of_evaluation(tmp_path):
    model = make_model(dtype=torch.float32, write_penalty=PENALTY)
    plain = copy.deepcopy(model)
    plain.config.write_penalty = 0
    expected = after_one_step(model, loss_of_documents_alone(model))
    batching = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
    arguments = TrainingArguments(**training_settings(tmp_path, max_steps=1, **batching))
    trainer = Trainer(model, arguments, padded, DOCUMENTS, DOCUMENTS)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.train()(**padded(DOCUMENTS)).loss.item())
    trainer.train()
    assert_close(model.state_dict(), expected)


def test_a_classifier_pays_for_each_rows_mean_gate():
    model, batch = TriCoreForSequenceClassification(make_config(write_penalty=PENALTY)), padded(DOCUMENTS)
    batch["labels"] = torch.tensor([0, 1, 1, 0])
    gates = [model.model(torch.tensor([ids]), output_gates=True).gates for ids, _ in DOCUMENTS]
    mean = torch.stack([torch.stack([x.write for x in row]).mean() for row in gates]).mean()
    assert_close(model.train()(**batch).loss - model.eval()(**batch).loss, PENALTY * mean)


def test_a_fixed_decay_stays_through_loading_and_training(tmp_path):
    settings = {"num_hidden_layers": 3, "layer_decay_init": [1.5, None], "fixed_decay_layers": [0]}
    model, ids = TriCoreForCausalLM(make_config(**settings, fast_decay_init=[2, 3])), random_ids(2, 20)
    assert [x.fast_decay.tolist() for x in model.model.layers] == [[1.5, 1.5], [2, 3], [2, 3]]
    model.model.layers[0].fast_decay += 2**-10
    model.save_pretrained(tmp_path)
    half = TriCoreForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = TriCoreForCausalLM.from_pretrained(tmp_path).requires_grad_(True)
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    assert model.model.layers[0].fast_decay.tolist() == half.model.layers[0].fast_decay.tolist() == [1.5 + 2**-10] * 2
    assert model.model.layers[1].fast_decay.tolist() != [2, 3]


@pytest.mark.parametrize(
    "setting",
    [{"write_threshold": 1}, {"write_penalty": -1}, {"layer_decay_init": [1, 2, 3]}, {"fixed_decay_layers": [2]}],
    ids=str,
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(Exception, match=f"{next(iter(setting))} must"):
        make_config(**setting)
