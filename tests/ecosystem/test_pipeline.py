import pytest
import torch
from transformers import pipeline

from tests.ecosystem.helpers import TEXTS, make_text_model


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_pipeline_continues_each_prompt_as_if_alone(batch_size, tokenizer, tmp_path):
    model = make_text_model(torch.float64)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    generator = pipeline("text-generation", str(tmp_path), device="cpu")
    settings = {"max_new_tokens": 6, "do_sample": False}
    results = generator(TEXTS, batch_size=batch_size, return_tensors=True, **settings)
    for text, (result,) in zip(TEXTS, results, strict=True):
        expected = model.generate(torch.tensor([list(text.encode())]), **settings)[0].tolist()
        assert result["generated_token_ids"][-len(expected) :] == expected
    assert generator(text, **settings) == [{"generated_text": tokenizer.decode(expected, skip_special_tokens=True)}]
