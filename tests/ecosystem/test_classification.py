import pytest
import torch
from torch.nn import functional
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
    pipeline,
)

from tests.ecosystem.helpers import TEXTS, after_one_step, logged_losses, make_text_model, training_settings
from tests.model.helpers import assert_close, assert_equal, make_config, make_model, perturb, random_ids
from tricore_hf import TriCoreForSequenceClassification


def make_classifier(dtype=torch.float64, **overrides):
    return perturb(TriCoreForSequenceClassification(make_config(**overrides)).to(dtype)).eval()


def test_each_row_is_scored_at_its_last_unmasked_token():
    model, ids = make_classifier(num_labels=3), random_ids(5, 4)
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 0]])
    alone = [model.model(row[kept][None]).last_hidden_state[0, -1] for row, kept in zip(ids, mask.bool(), strict=True)]
    assert_close(model(ids, mask).logits, model.score(torch.stack(alone)))
    assert_close(model(ids[:1]).logits, model.score(alone[0])[None])


def test_a_text_can_be_classified_in_pieces():
    model, ids = make_classifier(), random_ids(2, 6)
    mask = torch.tensor([[1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1]])
    cache = model(ids[:, :3], mask[:, :3]).past_key_values
    assert_close(model(ids[:, 3:], mask, past_key_values=cache).logits, model(ids, mask).logits)


@pytest.mark.parametrize(
    ("settings", "labels", "loss"),
    [
        ({"num_labels": 3}, [2, 0], functional.cross_entropy),
        ({"num_labels": 1}, [[0.5], [-2.0]], functional.mse_loss),
        ({"num_labels": 2, "problem_type": "regression"}, [[0.5, 1.0], [-2.0, 0.0]], functional.mse_loss),
        ({"num_labels": 2}, [[1.0, 1.0], [0.0, 1.0]], functional.binary_cross_entropy_with_logits),
    ],
)
def test_the_loss_follows_the_problem_type(settings, labels, loss):
    labels = torch.tensor(labels)
    output = make_classifier(torch.float32, **settings)(random_ids(2, 4), labels=labels)
    assert_close(output.loss, loss(output.logits, labels))


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_loads_with_only_the_head_new(tied, tmp_path):
    source, ids = make_model(tie_word_embeddings=tied), random_ids(2, 6)
    source.save_pretrained(tmp_path / "lm")
    model, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "lm", num_labels=3, output_loading_info=True
    )
    assert type(model) is TriCoreForSequenceClassification
    assert {name: set(keys) for name, keys in report.items() if keys} == {"missing_keys": {"score.weight"}}
    assert 0 < model.score.weight.abs().max() <= model.config.hidden_size**-0.5
    assert_close(model(ids).logits, model.score(source.model(ids).last_hidden_state[:, -1]))
    model.save_pretrained(tmp_path / "classifier")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier")
    assert_equal(loaded.state_dict(), model.state_dict())


def test_accumulating_gives_the_loss_and_update_of_one_batch(tmp_path):
    model, ids, labels = make_classifier(torch.float32), random_ids(4, 5), torch.tensor([0, 1, 1, 1])
    loss = model(ids, labels=labels).loss
    expected = after_one_step(model, loss)
    settings = training_settings(tmp_path, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    rows = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]
    trainer = Trainer(model, TrainingArguments(**settings), train_dataset=rows)
    trainer.train()
    assert_close(logged_losses(trainer)[0], loss)
    assert_close(model.state_dict(), expected)


def test_the_pipeline_scores_a_batch_as_its_texts_alone(tokenizer):
    model = TriCoreForSequenceClassification(make_text_model().config).eval()
    results = pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(TEXTS, batch_size=4)
    expected = torch.cat([model(torch.tensor([list(text.encode())])).logits for text in TEXTS]).softmax(-1).max(-1)
    assert [x["label"] for x in results] == [f"LABEL_{i}" for i in expected.indices]
    assert_close(torch.tensor([x["score"] for x in results]), expected.values)


def test_a_tagger_loads_a_language_model_skips_pads_and_reads_in_pieces(tmp_path):
    make_model().save_pretrained(tmp_path)
    tagger = AutoModelForTokenClassification.from_pretrained(tmp_path, num_labels=3)
    ids, labels = random_ids(2, 6), torch.randint(3, (2, 6))
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0]]).bool()
    labels[1, 0] = -100
    alone = torch.cat([tagger(row[kept][None]).logits[0] for row, kept in zip(ids, mask, strict=True)])
    output = tagger(ids, mask, labels=labels)
    assert_close(output.logits[mask], alone)
    assert_close(output.loss, functional.cross_entropy(alone, labels[mask]).float())
    assert tagger(ids, labels=torch.full_like(ids, -100)).loss == 0
    cache = tagger(ids[:, :4], mask[:, :4]).past_key_values
    assert_close(tagger(ids[:, 4:], mask[:, 4:], past_key_values=cache).logits, output.logits[:, 4:])


def test_a_tagger_accumulates_gradients_and_runs_in_its_pipeline(tokenizer, tmp_path):
    make_text_model(num_hidden_layers=1).save_pretrained(tmp_path)
    rows = [dict(tokenizer(x), labels=[int(c.isdigit()) for c in x]) for x in ("a1", "22 b", "c 3 d 44", "5")]
    trained = []
    for size in (1, 4):
        torch.manual_seed(0)
        tagger = AutoModelForTokenClassification.from_pretrained(tmp_path, id2label={0: "O", 1: "DIGIT"})
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        plain = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "use_cpu": True, "save_strategy": "no"}
        arguments = TrainingArguments(tmp_path / "out", max_steps=1, **batches, **plain)
        trainer = Trainer(tagger, arguments, DataCollatorForTokenClassification(tokenizer), rows, rows)
        trainer.train()
        trained.append(tagger.state_dict())
    assert_close(*trained)
    assert trainer.predict(rows).predictions.shape == (4, 8, 2)
    found = pipeline("token-classification", tagger, tokenizer=tokenizer, ignore_labels=[], device="cpu")("a 7")
    expected = tagger(**tokenizer("a 7", return_tensors="pt")).logits[0].softmax(-1).amax(-1)
    assert [x["score"] for x in found] == pytest.approx(expected.tolist(), abs=1e-5)
