"""Tools that only call the model as any other, and so need no second run on the oldest Transformers."""

import pytest
import torch
from datasets import Dataset
from transformers import pipeline

from tests.ecosystem.helpers import END, TEXTS, after_one_step, make_text_model, training_settings
from tests.model.helpers import assert_close
from tricore_hf.data.tokenizers import byte_tokenizer

PROMPTS = ["ROMEO:", "A much longer question?"]


@pytest.fixture
def model(tmp_path):
    model = make_text_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return model


def features_alone(model, text):
    return model.model(torch.tensor([list(text.encode())])).last_hidden_state[0]


def log_probability(model, prompt, answer):
    """Of the answer's ids, for this row alone."""
    ids = torch.tensor([[*prompt.encode(), *answer]])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)[-len(answer) :].sum()


def test_feature_extraction_gives_the_backbones_output(model, tmp_path):
    extract = pipeline("feature-extraction", str(tmp_path), device="cpu")
    assert_close(extract(TEXTS[0], return_tensors=True)[0], features_alone(model, TEXTS[0]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_sentence_transformers_embeds_each_text_as_if_alone(side, model, tmp_path):
    embedder = pytest.importorskip("sentence_transformers").SentenceTransformer(str(tmp_path), device="cpu")
    embedder.tokenizer.padding_side = side
    expected = torch.stack([features_alone(model, text)[-1] for text in TEXTS])
    assert_close(embedder.encode(TEXTS, convert_to_tensor=True), expected)


def test_dpo_takes_the_step_that_each_pair_gives_alone(model, tmp_path):
    trl = pytest.importorskip("trl")
    pairs = {"prompt": PROMPTS, "chosen": [" Ay me.", " No"], "rejected": [" O", " What of that?"]}
    losses = []
    for prompt, *answers in zip(*pairs.values(), strict=True):
        better, worse = (log_probability(model, prompt, [*x.encode(), END]) for x in answers)
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (better - worse - (better - worse).detach())))
    arguments = trl.DPOConfig(**training_settings(tmp_path / "run", max_steps=1, beta=0.1))
    trainer = trl.DPOTrainer(str(tmp_path), args=arguments, train_dataset=Dataset.from_dict(pairs))
    trainer.train()
    assert_close(trainer.model.state_dict(), after_one_step(model, sum(losses) / 2))


def test_grpo_takes_the_step_that_each_sample_gives_alone(model, tmp_path):
    trl, samples = pytest.importorskip("trl"), []

    def reward(prompts, completion_ids, **_):
        samples.extend(zip(prompts, completion_ids, strict=True))
        return [1.0, -1.0] * 2

    sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 6}
    plain = {"max_steps": 1, "scale_rewards": "none", "loss_type": "grpo"}
    arguments = trl.GRPOConfig(**training_settings(tmp_path / "run", **sizes, **plain))
    trainer = trl.GRPOTrainer(str(tmp_path), reward, arguments, Dataset.from_dict({"prompt": PROMPTS}))
    trainer.train()
    gains = [(-1) ** i * log_probability(model, *sample) / len(sample[1]) for i, sample in enumerate(samples)]
    assert_close(trainer.model.state_dict(), after_one_step(model, -sum(gains) / 4))
