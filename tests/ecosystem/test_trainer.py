import copy

import pytest
import torch
from torch.nn import functional
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from tests.ecosystem.helpers import (
    TEXTS,
    after_one_step,
    logged_losses,
    make_text_model,
    mean_token_loss,
    training_settings,
)
from tests.model.helpers import assert_close, assert_equal

DOCUMENTS = [list(text.encode()) for text in TEXTS]


def make_trainer(model, tokenizer, folder, **settings):
    rows = [{"input_ids": ids} for ids in DOCUMENTS]
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Trainer(model, TrainingArguments(**training_settings(folder, **settings)), collator, rows, rows)


@pytest.mark.parametrize(("rows", "accumulated", "checkpointing"), [(6, 1, False), (2, 3, False), (1, 6, True)])
def test_accumulating_gives_the_loss_and_update_of_one_batch(rows, accumulated, checkpointing, tokenizer, tmp_path):
    model = make_text_model()
    loss = mean_token_loss(model, DOCUMENTS)
    expected = after_one_step(model, loss)
    batching = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulated}
    trainer = make_trainer(model, tokenizer, tmp_path, max_steps=1, gradient_checkpointing=checkpointing, **batching)
    trainer.train()
    assert_close(logged_losses(trainer)[0], loss)
    assert_close(model.state_dict(), expected)


def test_pads_on_the_left_give_the_loss_and_update_of_the_rows_alone(tokenizer, tmp_path):
    tokenizer.padding_side, model = "left", make_text_model()
    loss = mean_token_loss(model, DOCUMENTS)
    expected = after_one_step(model, loss)
    trainer = make_trainer(model, tokenizer, tmp_path, max_steps=1)
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), loss)
    trainer.train()
    assert_close(logged_losses(trainer)[0], loss)
    assert_close(model.state_dict(), expected)


def test_label_smoothing_scores_the_next_token(tokenizer, tmp_path):
    model = make_text_model()
    logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in DOCUMENTS])
    targets = torch.tensor([token for ids in DOCUMENTS for token in ids[1:]])
    loss = make_trainer(model, tokenizer, tmp_path, label_smoothing_factor=0.1).evaluate()["eval_loss"]
    assert_close(torch.tensor(loss), functional.cross_entropy(logits, targets, label_smoothing=0.1))


def test_evaluation_gives_the_loss_and_only_logits(tokenizer, tmp_path):
    model = make_text_model()
    trainer = make_trainer(model, tokenizer, tmp_path)
    model.config.use_cache = True  # Trainer turned it off, and has to leave a cache out of the predictions
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), mean_token_loss(model, DOCUMENTS))
    logits = torch.from_numpy(trainer.predict(trainer.eval_dataset).predictions)
    assert_close(logits[0, : len(DOCUMENTS[0])], model(torch.tensor(DOCUMENTS[:1])).logits[0])


def test_a_resumed_run_ends_with_the_same_weights(tokenizer, tmp_path):
    whole = make_text_model()
    resumed = copy.deepcopy(whole)
    settings = {"optim": "adamw_torch", "max_steps": 4, "per_device_train_batch_size": 2}
    make_trainer(whole, tokenizer, tmp_path, save_strategy="steps", save_steps=2, **settings).train()
    make_trainer(resumed, tokenizer, tmp_path, **settings).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_equal(resumed.state_dict(), whole.state_dict())
