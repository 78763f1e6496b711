"""What the conformance suite does not reach in the Triton backend: its repairs, its fallback, and real GPU sizes."""

import pytest
import torch

from tests.conftest import GPU
from tests.kernels import oracle
from tests.kernels.cases import (
    NOT_PER_TOKEN,
    OPERATORS,
    TOLERANCE,
    assert_matches_oracle,
    outputs_and_gradients,
    random_call,
    random_events,
    relative_error,
    run,
)

pytest.importorskip("triton")

from tricore_hf.kernels import triton_backend
from tricore_hf.kernels.triton_backend import memory, scan

every_operator = pytest.mark.parametrize("operator", OPERATORS)
both_scans = pytest.mark.parametrize("operator", OPERATORS[:2])


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "triton")


def slow_to_forget(call, openness):
    """Scale the gates by about `openness`, a number or one a token."""
    tensors, openness = call.tensors, torch.as_tensor(openness)[..., None]
    if call.operator == "trace_scan":
        return call.with_tensors(gate=tensors["gate"] * openness)
    inputs = tensors["inputs"].clone()
    inputs[:, :, 1] += openness.log()
    return call.with_tensors(inputs=inputs, decay=torch.ones_like(tensors["decay"]))


@both_scans
def test_repairs_redo_some_segments_and_skip_others(operator, monkeypatch):
    monkeypatch.setattr(scan, "SEGMENT_LENGTH", 8)
    monkeypatch.setattr(scan, "WARM_UP_LENGTH", 8)
    monkeypatch.setattr(scan, "REPAIR_SPANS", (3,))
    events = random_events(2, 61, start=0, reset=0)
    events[:, 35] = oracle.START
    assert_matches_oracle(slow_to_forget(random_call(operator, length=61, events=events), 0.05), GPU)


@both_scans
def test_the_gpu_tiling_of_the_scans(operator, monkeypatch):
    monkeypatch.setattr(scan, "INTERPRETED", False)
    assert_matches_oracle(random_call(operator, 1, 7, heads=3, size=48, events=random_events(1, 7)), GPU)


@pytest.mark.parametrize(("size", "length"), [(16, 40), (64, 70)], ids=["chunks of 16", "chunks of 32"])
def test_the_gpu_chunks_of_the_memory(size, length, monkeypatch):
    monkeypatch.setattr(memory, "INTERPRETED", False)
    assert_matches_oracle(random_call("memory", 1, length, 1, size, hops=1, events=random_events(1, length)), GPU)


def test_the_memory_as_on_long_rows_with_kept_writes_and_several_chunks_a_program(monkeypatch):
    monkeypatch.setattr(memory, "LONG_ROW", 64)
    monkeypatch.setattr(memory, "READ_BACKWARD_PROGRAMS", 1)
    assert_matches_oracle(random_call("memory", batch=1, length=70, hops=1), GPU)


@pytest.mark.parametrize("delta", [True, False])
def test_one_token_of_the_memory_with_each_event(delta):
    events = torch.tensor([[0], [oracle.PAD], [oracle.START]], dtype=torch.uint8)
    call = random_call("memory", 3, 1, heads=1, size=5, hops=1, events=events, flag=delta)
    assert_matches_oracle(call, GPU)


def test_tiny_fp16_reads_keep_their_direction():
    call = random_call("memory", 1, 20, heads=1, dtype=torch.float16)
    tiny = call.with_tensors(rate=1e-7 * call.tensors["rate"], state=1e-7 * call.tensors["state"]).to(GPU)
    actual, cotangents = outputs_and_gradients(run, tiny)
    expected, _ = outputs_and_gradients(
        lambda x: oracle.memory(*x.arguments), tiny.map(torch.Tensor.double), cotangents
    )
    for name in ("gradient of rate", "gradient of state"):
        assert relative_error(actual[name], expected[name]) <= TOLERANCE[torch.float16]


def test_heads_too_large_for_the_memory_kernel_fall_back():
    assert_matches_oracle(random_call("memory", 1, 5, heads=1, size=130), GPU)


def test_a_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setattr(triton_backend, "INTERPRETED", False)
    with pytest.raises(RuntimeError, match="need a CUDA device"):
        triton_backend.check_device(torch.device("cpu"))


@pytest.mark.gpu
@every_operator
@pytest.mark.parametrize(
    ("size", "hops", "dtype"),
    [
        (64, 0, torch.bfloat16),
        (64, 2, torch.bfloat16),
        (128, 2, torch.bfloat16),
        (32, 3, torch.bfloat16),
        (80, 1, torch.bfloat16),
        (24, 1, torch.bfloat16),
        (64, 2, torch.float16),
        (64, 2, torch.float32),
    ],
    ids=str,
)
def test_realistic_sizes(operator, size, hops, dtype):
    events = random_events(2, 300, pad=0.05, start=0.002, reset=0.02)
    assert_matches_oracle(random_call(operator, 2, 300, 12, size, hops, dtype, events), "cuda")


@pytest.mark.gpu
def test_fifteen_hops():
    """A long chain through a random memory amplifies any rounding, so this memory stays close to the identity."""
    call = random_call("memory", 2, 100, 12, 32, hops=15)
    keys, values, state = (call.tensors[name] for name in ("write_keys", "values", "state"))
    call = call.with_tensors(
        values=keys + 0.2 * values, state=torch.eye(32) + state, log_decay=torch.full((12,), -1e-3)
    )
    assert_matches_oracle(call, "cuda")


@pytest.mark.gpu
@every_operator
def test_long_rows_in_bf16(operator):
    assert_matches_oracle(random_call(operator, 1, 2100, 12, 64, dtype=torch.bfloat16), "cuda")


@pytest.mark.gpu
@both_scans
def test_long_rows_that_forget_only_in_places(operator):
    openness = torch.full((2100,), 1e-3)
    openness[1500:1700] = 1
    assert_matches_oracle(slow_to_forget(random_call(operator, 2, 2100, 12, 64), openness), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("in_runs", [True, False])
def test_repeated_keys_in_bf16(in_runs):
    call = random_call("memory", 2, 256, 12, 64, dtype=torch.bfloat16)
    which = torch.arange(256) // 16 if in_runs else torch.randint(4, (256,))
    call = call.with_tensors(
        write_keys=call.tensors["write_keys"][:, which],
        rate=torch.full_like(call.tensors["rate"], 0.999),
        log_decay=torch.zeros(12),
    )
    assert_matches_oracle(call, "cuda")


@pytest.mark.gpu
@every_operator
@pytest.mark.parametrize("length", [1, 120, 1500])
def test_a_cuda_graph_replays_on_new_inputs_bit_for_bit(operator, length):
    def new_call(events=None):
        return random_call(operator, 2, length, 12, 64, dtype=torch.bfloat16, events=events).to("cuda")

    call, later = new_call(), new_call(random_events(2, length, pad=0.99, start=0, reset=0))
    expected, cotangents = outputs_and_gradients(run, later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual, _ = outputs_and_gradients(run, call, cotangents)
    for captured, new in zip((*call.tensors.values(), call.events), later.arguments, strict=False):
        captured.copy_(new)
    graph.replay()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    """One test for all three operators, so that no two of them take their memory at once."""
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    length, heads, size = 2048, 12, 64
    batch = 2**31 // (length * heads * size) + 2

    def last_rows(call):
        call = call.map(lambda x: x.detach().requires_grad_())
        outputs = run(call)
        per_row = [x for name, x in call.tensors.items() if name == "state" or name not in NOT_PER_TOKEN]
        gradients = torch.autograd.grad(outputs, per_row, [x.detach() for x in outputs])
        return [x[-1].detach().clone() for x in (*outputs, *gradients)]

    for operator in OPERATORS:
        small = random_call(operator, 2, length, heads, size, dtype=torch.bfloat16).to("cuda")
        rows = (torch.arange(batch, device="cuda") == batch - 1).long()
        per_row = {name: x[rows] for name, x in small.tensors.items() if name == "state" or name not in NOT_PER_TOKEN}
        if operator == "memory":
            small = small.with_tensors(read_keys=small.tensors["write_keys"])
            per_row["read_keys"] = per_row["write_keys"]
        large = type(small)(operator, small.tensors | per_row, small.events[rows], small.flags)
        for actual, expected in zip(last_rows(large), last_rows(small), strict=True):
            assert relative_error(actual, expected) <= TOLERANCE[torch.bfloat16]
        del large, per_row
        torch.cuda.empty_cache()
