"""What the Numba kernels promise beyond the conformance suite."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels import oracle
from tests.kernels.cases import OPERATORS, assert_matches_oracle, outputs_and_gradients, random_call, random_events, run
from tricore_hf.kernels import numba_backend
from tricore_hf.kernels.numba_backend import threads

every_operator = pytest.mark.parametrize("operator", OPERATORS)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _numba(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    monkeypatch.setattr(threads, "SMALLEST_SHARED_WORK", 0)
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def repeatable(operator, batch=11):
    """A function that tells whether running one call again gives the same bits, gradients included."""
    call = random_call(operator, batch, 40, heads=8, events=random_events(batch, 40))
    expected, cotangents = outputs_and_gradients(run, call)

    def repeats(_=None):
        actual, _ = outputs_and_gradients(run, call, cotangents)
        return all(torch.equal(actual[name], expected[name]) for name in expected)

    return repeats


@every_operator
@pytest.mark.parametrize("batch", [1, 11])
@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads(operator, batch, openmp, monkeypatch):
    torch.set_num_threads(1)
    repeats = repeatable(operator, batch)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    for count in 2, 3, 5:
        torch.set_num_threads(count)
        assert repeats()
        assert torch.get_num_threads() == count


@every_operator
def test_several_python_threads_at_once(operator):
    torch.set_num_threads(2)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeatable(operator), range(9)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    torch.set_num_threads(2)
    call = random_call("memory")
    expected = run(call)

    def child():
        assert all(map(torch.equal, run(call), expected))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0


@every_operator
def test_rows_that_share_a_task_and_widths_of_several_blocks(operator):
    assert_matches_oracle(random_call(operator, 11, 20, heads=8, events=random_events(11, 20)), CPU)


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_short_memory_rows_with_pads_and_documents(delta, dtype):
    events = random_events(8, 3, pad=0.3, start=0.3)
    assert_matches_oracle(random_call("memory", 8, 3, dtype=dtype, events=events, flag=delta), CPU)


@every_operator
@pytest.mark.parametrize("length", [1, 20])
def test_nan_in_any_input_reaches_an_output(operator, length):
    call = random_call(operator, length=length)
    for name, tensor in call.tensors.items():
        poisoned = tensor.clone()
        poisoned.view(-1)[0] = torch.nan
        assert any(x.isnan().any() for x in run(call.with_tensors(**{name: poisoned}))), name


@every_operator
@pytest.mark.parametrize("length", [2, 20])
def test_bf16_is_read_exactly_and_written_as_torch_rounds_it(operator, length):
    call = random_call(operator, length=length, dtype=torch.bfloat16)
    next(iter(call.tensors.values())).view(-1)[0] = torch.nan
    for actual, exact in zip(run(call), run(call.map(torch.Tensor.float)), strict=True):
        torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


@every_operator
def test_a_second_derivative_is_an_error_and_not_a_silent_zero(operator):
    call = random_call(operator, length=5).map(torch.Tensor.requires_grad_)
    first = next(iter(call.tensors.values()))
    (gradient,) = torch.autograd.grad(run(call)[-1].square().sum(), first, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@every_operator
def test_a_batch_of_gradients(operator):
    call = random_call(operator, length=5).map(torch.Tensor.requires_grad_)
    first, state = next(iter(call.tensors.values())), run(call)[-1]
    cotangents = torch.randn(2, *state.shape)
    expected = [torch.autograd.grad(state, first, x, retain_graph=True)[0] for x in cotangents]
    assert torch.equal(torch.autograd.grad(state, first, cotangents, is_grads_batched=True)[0], torch.stack(expected))


def test_the_fp32_sigmoid_is_accurate_over_its_whole_range():
    logits = torch.linspace(-80, 80, 1000 * 32).view(1000, 1, 32)
    candidate = torch.full_like(logits, 32.0)  # its SiLU is exactly 32
    call = random_call("surprise_scan", 1000, 1)
    inputs = torch.stack([candidate, logits - 32], 2)
    summaries = run(call.with_tensors(inputs=inputs, state=torch.zeros(1000, 32)))[0]
    expected = 32 * torch.sigmoid(inputs[:, :, 1].double() + 32)
    torch.testing.assert_close(summaries.double(), expected, rtol=3e-7, atol=0)


def test_the_callers_denormal_mode_is_restored():
    run(random_call("surprise_scan"))
    assert (torch.tensor(1e-38) / 4).item() > 0


@pytest.mark.skipif(not numba_backend.compiler.IS_X86, reason="other CPUs are not slow on denormals")
def test_a_decaying_state_skips_the_denormals():
    call = random_call("memory", length=32)
    state = torch.ones_like(call.tensors["state"])
    call = call.with_tensors(rate=0 * call.tensors["rate"], log_decay=torch.full((2,), -3.0), state=state)
    assert not run(call)[1].any()


def test_the_memory_saves_only_its_inputs_and_outputs_for_backward():
    call = random_call("memory", length=100).map(torch.Tensor.requires_grad_)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        outputs = run(call)
    assert set(saved) <= {x.data_ptr() for x in (*call.tensors.values(), call.events, *outputs)}


@every_operator
def test_an_empty_batch_has_zero_gradients(operator):
    results, _ = outputs_and_gradients(run, random_call(operator, batch=0))
    assert not any(x.any() for x in results.values())


@every_operator
def test_mismatched_tensors_are_refused(operator):
    call = random_call(operator, events=torch.full((2, 5), oracle.PAD, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"events is \[2, 5\] on cpu, and must be \[2, 37\]"):
        run(call)
    with pytest.raises(TypeError, match="state must be float32 or float64"):
        run(random_call(operator).map(torch.Tensor.half))


def test_other_devices_are_refused():
    with pytest.raises(RuntimeError, match="only on CPUs"):
        numba_backend.check_device(torch.device("meta"))
