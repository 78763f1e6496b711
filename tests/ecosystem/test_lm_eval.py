import json

import pytest
import torch

from tests.ecosystem.helpers import END, TEXTS, make_text_model
from tests.model.helpers import assert_close

lm_eval = pytest.importorskip("lm_eval")

ANSWERS = ["yes", "no, never"]


@pytest.fixture
def model():
    return make_text_model()


@pytest.fixture
def evaluate(model, tokenizer, tmp_path):
    """Run a task over TEXTS on the saved model, and return the responses to each."""
    from lm_eval.tasks import TaskManager

    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))

    def run(**settings):
        rows = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
        task = {"task": "tiny", "test_split": "train", "doc_to_text": "text", **rows, **settings}
        results = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": str(tmp_path)},
            [task],
            batch_size=4,
            device="cpu",
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        return [sample["filtered_resps"] for sample in results["samples"]["tiny"]]

    return run


def log_likelihood(model, context, continuation):
    ids = torch.tensor([[*context, *continuation]])
    log_probabilities = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])
    return log_probabilities[0, -len(continuation) :].sum().item()


def test_choices_get_their_log_likelihood(model, evaluate):
    responses = evaluate(output_type="multiple_choice", doc_to_choice=ANSWERS, doc_to_target=0)
    expected = [[log_likelihood(model, text.encode(), f" {x}".encode()) for x in ANSWERS] for text in TEXTS]
    assert_close([[score for score, _ in row] for row in responses], expected, torch.float32)


def test_whole_texts_get_their_log_likelihood(model, evaluate):
    responses = evaluate(output_type="loglikelihood_rolling", doc_to_target="text")
    assert_close(responses, [[log_likelihood(model, [END], text.encode())] for text in TEXTS], torch.float32)


def test_generation_equals_generate(model, tokenizer, evaluate):
    settings = {"until": ["never said"], "max_gen_toks": 6, "do_sample": False}
    responses = evaluate(output_type="generate_until", doc_to_target="text", generation_kwargs=settings)
    for text, response in zip(TEXTS, responses, strict=True):
        prompt = torch.tensor([list(text.encode())])
        new_tokens = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :]
        assert response == [tokenizer.decode(new_tokens, skip_special_tokens=True)]
