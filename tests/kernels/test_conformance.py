"""One suite that holds every backend to the token-by-token fp64 oracle."""

import itertools

import pytest
import torch

from tests.kernels import oracle
from tests.kernels.cases import OPERATORS, assert_matches_oracle, outputs_and_gradients, random_call, random_events, run
from tricore_hf.backends_tricore import backend_name

every_operator = pytest.mark.parametrize("operator", OPERATORS)


@pytest.fixture(params=[torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and backend_name(device) == "triton" and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bf16 arithmetic")
    return request.param


@every_operator
def test_every_dtype_with_pads_documents_and_resets(operator, device, dtype):
    call = random_call(operator, length=75, dtype=dtype, events=random_events(2, 75))
    assert_matches_oracle(call, device)


@every_operator
def test_output_dtypes(operator, device, dtype):
    exact = torch.promote_types(dtype, torch.float32)
    *outputs, state = run(random_call(operator, length=3, dtype=dtype).to(device))
    assert state.dtype == exact
    assert {x.dtype for x in outputs} == {exact if operator == "surprise_scan" else dtype}


@every_operator
@pytest.mark.parametrize(
    ("batch", "length", "heads", "size", "hops"),
    [(1, 1, 1, 16, 0), (3, 1, 2, 16, 2), (1, 64, 3, 5, 1), (1, 129, 1, 40, 3), (2, 2, 1, 5, 2)],
)
def test_unfriendly_shapes(operator, device, batch, length, heads, size, hops):
    assert_matches_oracle(random_call(operator, batch, length, heads, size, hops), device)


@pytest.mark.parametrize("operator", ["surprise_scan", "memory"])
def test_ablated(operator, device):
    assert_matches_oracle(random_call(operator, length=70, events=random_events(2, 70), flag=False), device)


@every_operator
def test_any_split_equals_one_pass(operator, device):
    def in_pieces(call):
        pieces, state = [], call.tensors["state"]
        for start, stop in itertools.pairwise([0, 1, 2, 19, 90]):
            *outputs, state = run(call.tokens(start, stop).with_tensors(state=state))
            pieces.append(outputs)
        return *(torch.cat(column, 1) for column in zip(*pieces, strict=True)), state

    assert_matches_oracle(random_call(operator, length=90, events=random_events(2, 90)), device, in_pieces)


@every_operator
def test_strided_inputs(operator, device):
    def strided(call):
        return run(call.map(lambda x: torch.stack([x, x], -1)[..., 0]))

    assert_matches_oracle(random_call(operator, length=9), device, strided)


@every_operator
def test_a_row_of_pads_keeps_the_state_exactly(operator, device):
    call = random_call(operator, length=70, events=torch.full((2, 70), oracle.PAD, dtype=torch.uint8)).to(device)
    assert torch.equal(run(call)[-1], call.tensors["state"])


@every_operator
def test_documents_starting_at_chunk_edges(operator, device):
    events = torch.zeros(1, 130, dtype=torch.uint8)
    events[:, [0, 15, 16, 31, 32, 63, 64, 128, 129]] = oracle.START
    assert_matches_oracle(random_call(operator, 1, 130, heads=1, events=events), device)


def test_repeated_keys_at_full_rate(device):
    call = random_call("memory", 1, 100, heads=1)
    tensors = call.tensors
    call = call.with_tensors(
        write_keys=tensors["write_keys"][:, :2].repeat_interleave(50, 1),
        rate=torch.full_like(tensors["rate"], 0.999),
        log_decay=torch.zeros(1),
    )
    assert_matches_oracle(call, device)


@pytest.mark.parametrize("log_decay", [0.0, -3.0, -40.0])
def test_extreme_memory_decays(device, log_decay):
    call = random_call("memory", 1, 70, heads=1, hops=0, events=random_events(1, 70))
    assert_matches_oracle(call.with_tensors(log_decay=torch.tensor([log_decay])), device)


def test_an_empty_memory_reads_zero_with_finite_gradients(device):
    call = random_call("memory", length=20, hops=3)
    rate = call.tensors["rate"].clone()
    rate[:, :8] = 0
    call = call.with_tensors(rate=rate, state=torch.zeros_like(call.tensors["state"]))
    assert not run(call.to(device))[0][:, :8].any()
    assert_matches_oracle(call, device)


def test_zero_addresses_and_closed_gates(device):
    call = random_call("trace_scan", length=20, events=random_events(2, 20, reset=0.3))
    addresses, gate = call.tensors["addresses"].clone(), call.tensors["gate"].clone()
    addresses[:, ::3] = 0
    gate[:, ::2] = 0
    gate[:, 5] = 1
    assert_matches_oracle(call.with_tensors(addresses=addresses, gate=gate), device)


def test_saturated_surprise_inputs(device):
    call = random_call("surprise_scan", length=12)
    assert_matches_oracle(call.with_tensors(inputs=60 * call.tensors["inputs"]), device)


@pytest.mark.parametrize("forgets", [True, False])
@pytest.mark.parametrize("operator", ["surprise_scan", "trace_scan"])
def test_long_rows_are_exact_whether_or_not_they_forget_their_start(operator, device, forgets):
    call = random_call(operator, 1, 600, heads=1, dtype=torch.float64)
    if not forgets and operator == "surprise_scan":
        inputs = call.tensors["inputs"] - torch.tensor([[0.0], [12.0]])
        call = call.with_tensors(inputs=inputs, decay=torch.ones_like(call.tensors["decay"]))
    elif not forgets:
        call = call.with_tensors(gate=1e-3 * call.tensors["gate"])
    assert_matches_oracle(call, device)


@every_operator
def test_custom_ops_pass_opcheck(operator, device):
    if backend_name(device) == "torch":
        pytest.skip("the torch backend has no custom ops")
    call = random_call(operator, length=5).to(device).map(torch.Tensor.requires_grad_)
    torch.library.opcheck(getattr(torch.ops.tricore, f"{backend_name(device)}_{operator}").default, call.arguments)


def test_an_output_that_a_kernel_leaves_unwritten_fails(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    monkeypatch.setattr("tricore_hf.kernels.numba_backend.launch.run_on_threads", lambda *_: None)
    outputs, _ = outputs_and_gradients(run, random_call("memory"))
    assert all(x.isnan().all() for x in outputs.values())
