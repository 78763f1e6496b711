import pytest

from tricore_hf.data.tokenizers import byte_tokenizer

TRANSFORMERS_MARKERS = [
    "accelerate_tests",
    "flash_attn_3_test",
    "flash_attn_4_test",
    "flash_attn_test",
    "slow",
    "torch_compile_test",
]


def pytest_configure(config):
    for name in TRANSFORMERS_MARKERS:
        config.addinivalue_line("markers", f"{name}: set by Transformers' ModelTesterMixin")


@pytest.fixture
def tokenizer():
    return byte_tokenizer()
