import pytest
import torch
from datasets import Dataset

from tests.ecosystem.helpers import (
    END,
    TEXTS,
    after_one_step,
    logged_losses,
    make_text_model,
    mean_token_loss,
    training_settings,
)
from tests.model.helpers import assert_close

trl = pytest.importorskip("trl")


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "per_device_train_batch_size": 8},
        {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
        {"packing": True, "per_device_train_batch_size": 8, "padding_free": True},
    ],
    ids=["packed", "accumulated", "flattened"],
)
def test_packed_documents_train_as_if_each_were_alone(settings, tokenizer, tmp_path):
    model = make_text_model()
    loss = mean_token_loss(model, [[*text.encode(), END] for text in TEXTS])
    expected = after_one_step(model, loss)
    arguments = trl.SFTConfig(**training_settings(tmp_path, max_steps=1, max_length=40, **settings))
    dataset = Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer)
    assert 1 < len(trainer.train_dataset) < len(TEXTS)
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), loss)
    trainer.train()
    assert_close(logged_losses(trainer)[0], loss)
    assert_close(model.state_dict(), expected)


def test_it_trains_an_adapter_on_a_saved_model(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    model = make_text_model()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    arguments = trl.SFTConfig(**training_settings(tmp_path / "run", max_steps=2, max_length=40, packing=True))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = trl.SFTTrainer(
        str(tmp_path), arguments, train_dataset=Dataset.from_dict({"text": TEXTS}), peft_config=lora
    )
    trainer.train()
    first, second = logged_losses(trainer)
    assert_close(first, mean_token_loss(model, [[*text.encode(), END] for text in TEXTS]))
    assert second < first
