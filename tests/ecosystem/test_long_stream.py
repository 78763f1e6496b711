"""A short form of `python -m evaluation.long_stream`."""

import math

import pytest
import torch

from evaluation.long_stream import WRITES, follow_stream


@pytest.mark.parametrize("write", WRITES)
def test_a_long_stream_stays_finite_and_bf16_follows_fp32(write):
    exact, rounded = (follow_stream(write, dtype, 20_001) for dtype in (torch.float32, torch.bfloat16))
    assert exact[-1].tokens == rounded[-1].tokens == 20_001
    assert all(x.finite_logits and math.isfinite(x.largest_state_entry) for x in exact + rounded)
    assert rounded[-1].largest_state_entry == pytest.approx(exact[-1].largest_state_entry, rel=0.05)
    growth = exact[-1].largest_state_entry / exact[9].largest_state_entry
    assert growth > 3 if write.startswith("Hebbian") else growth < 1.5
