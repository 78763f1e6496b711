from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tricore_hf.data.tokenizers import byte_tokenizer

TOKENIZER = byte_tokenizer()


@given(st.text())
def test_ids_are_the_utf8_bytes(text):
    ids = TOKENIZER(text).input_ids
    assert ids == list(text.encode())
    assert TOKENIZER.decode(ids) == text


def test_it_loads_without_custom_code(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    batch = AutoTokenizer.from_pretrained(tmp_path)(["é , n't", "a"], padding=True)
    assert batch.input_ids == [list("é , n't".encode()), [97] + [255] * 7]
    assert set(batch) == {"input_ids", "attention_mask"}
