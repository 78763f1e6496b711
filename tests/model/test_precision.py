import copy

import pytest
import torch

from tests.kernels.cases import relative_error
from tests.model.helpers import (
    HOLD,
    RESET,
    TEXT_BLOCK,
    assert_equal,
    cache_after,
    gradients,
    is_interpreted,
    make_model,
    random_ids,
    skip_if_unsupported,
)
from tricore_hf import TriCoreForCausalLM, TriCoreStream

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def rounding_errors(count, dtype):
    return count * torch.finfo(dtype).eps


def flat(tensors):
    return torch.cat([x.flatten().float() for x in tensors.values()])


@half_dtypes
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("settings", [{}, TEXT_BLOCK], ids=["plain", "text block"])
def test_half_precision_follows_fp32_in_logits_and_gradients(device, dtype, autocast, settings):
    skip_if_unsupported(device, dtype)
    half = make_model(device, dtype, num_hidden_layers=1, head_dim=16, **settings)
    exact = copy.deepcopy(half).float()
    model = exact if autocast else half
    # A closed gate on an empty trace, and reads from an empty memory, are where a plain normalisation gives NaN.
    ids = torch.tensor([[HOLD, 3, RESET, HOLD, 4, 5, 6, 4]], device=device)
    expected = exact(ids, labels=ids)
    expected_gradients = flat(gradients(exact, expected.loss))
    with torch.autocast(device.type, dtype, enabled=autocast):
        output = model(ids, labels=ids)
    assert output.logits.dtype == dtype
    assert {x.dtype for x in output.past_key_values.states[0]} == {torch.float32}
    assert relative_error(output.logits, expected.logits) < rounding_errors(4, dtype)
    assert relative_error(flat(gradients(model, output.loss)), expected_gradients) < rounding_errors(8, dtype)


@half_dtypes
def test_a_long_stream_stays_close_to_fp32(device, dtype):
    skip_if_unsupported(device, dtype)
    half = make_model(device, dtype, num_hidden_layers=1, head_dim=16, fast_decay_init=[7, 30])
    streams = TriCoreStream(half), TriCoreStream(copy.deepcopy(half).float())
    for ids in random_ids(1, 16 if is_interpreted(device) else 1500, device).chunk(2, 1):
        logits = [stream.feed(ids) for stream in streams]
    assert relative_error(*logits) < rounding_errors(4, dtype)
    for tensors in zip(*(stream.cache.states[0] for stream in streams), strict=True):
        assert relative_error(*tensors) < rounding_errors(4, dtype)


@half_dtypes
def test_a_decay_that_16_bits_would_round_to_one_still_decays(dtype):
    model = make_model(dtype=dtype, num_hidden_layers=1, head_dim=16, fast_decay_init=9)
    cache = cache_after(model, torch.tensor([[3, 4, 5]]))
    before = cache.states[0].F
    cache_after(model, torch.full((1, 500), HOLD), past_key_values=cache)
    left = model.model.layers[0].fast_decay.double().sigmoid() ** 500
    assert relative_error(cache.states[0].F, left[:, None, None] * before) < 1e-4


@half_dtypes
def test_loading_in_half_precision_keeps_the_decays_in_fp32(dtype, tmp_path):
    model = make_model(dtype=torch.float32, head_dim=16)
    model.save_pretrained(tmp_path)
    loaded = TriCoreForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    kept = ("base_decay", "fast_decay", "fast_lr")
    expected = {name: x if name.endswith(kept) else x.to(dtype) for name, x in model.state_dict().items()}
    assert_equal(loaded.state_dict(), expected)
    assert loaded.generate(random_ids(1, 3), max_new_tokens=2).shape == (1, 5)
