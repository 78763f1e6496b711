import pytest
import torch


@pytest.fixture(autouse=True)
def _empty_tensors_hold_nan():
    """Fresh memory is often zeros or an earlier call's result, either of which can hide an element never written."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # in which torch fills every empty tensor
    yield
    torch.set_deterministic_debug_mode(before)
