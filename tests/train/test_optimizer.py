import pytest
import torch

from tests.train.test_step import SMALL
from tricore_hf.train.loop import Training
from tricore_hf.train.muon import Muon, orthogonalised
from tricore_hf.train.optimizer import clip_gradients

MUON = SMALL.changed(optimizer="muon")


@pytest.mark.parametrize(
    ("architecture", "matrices"),
    [
        ("tricore", {"surprise_proj", "up", "down", "address_proj", "out_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("mamba2", {"in_proj", "out_proj"}),
        ("gated_deltanet", {"in_proj_qkvz", "out_proj", "gate_proj", "up_proj", "down_proj"}),
    ],
)
def test_muon_takes_the_large_matrices_and_adamw_all_the_rest(architecture, matrices):
    training = Training(MUON.changed({"architecture": architecture}))
    training.step(0)
    states = {name: set(training.stepper.optimizer.state[x]) for name, x in training.model.named_parameters()}
    taken = {name for name, state in states.items() if state == {"momentum_buffer"}}
    assert {name.split(".")[-2] for name in taken} == matrices
    assert not any("gate.down" in name for name in taken)
    assert all("exp_avg" in state for name, state in states.items() if name not in taken)


def test_the_schedule_reaches_both_optimizers():
    training = Training(MUON)
    before = {name: x.clone() for name, x in training.model.state_dict().items()}
    batch = training.source.batch(0, slice(None), training.accelerator.device)
    training.stepper(batch, learning_rate=0.0)
    torch.testing.assert_close(training.model.state_dict(), before, rtol=0, atol=0)
    training.stepper(batch, learning_rate=0.01)
    for name in ("lm_head.weight", "model.layers.0.mlp.up.weight"):
        assert not torch.equal(training.model.state_dict()[name], before[name])


def test_an_overflow_in_one_of_muons_matrices_skips_the_whole_step():
    training = Training(MUON)
    model, optimizer = training.model, training.stepper.optimizer
    before, scaler = model.lm_head.weight.clone(), torch.amp.GradScaler(model.device.type)
    ids = torch.ones(1, 4, dtype=torch.long, device=model.device)
    scaler.scale(model(ids, labels=ids).loss).backward()
    model.model.layers[0].mlp.up.weight.grad[0, 0] = torch.inf
    scaler.step(optimizer)
    assert torch.equal(model.lm_head.weight, before)
    assert not optimizer.state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batched_muon_takes_the_steps_of_torchs(dtype):
    starts = [torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 48), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in starts] for _ in range(2))
    optimizers = Muon(ours, 0.02, 0.1, dtype), torch.optim.Muon(theirs, 0.02, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, starts, strict=True):
        assert (one - other).norm() < 0.05 * (other - start).norm()  # torch's always rounds to bf16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tall", [False, True])
def test_rounding_never_blows_up_a_matrix_of_nearly_equal_rows(dtype, tall):
    torch.manual_seed(0)
    matrices = torch.randn(2000, 4, 4).sign() @ (torch.randn(2000, 4, 16) * (3 * torch.randn(2000, 4, 1)).exp())
    result = orthogonalised((matrices.mT if tall else matrices).to(dtype))
    assert torch.linalg.matrix_norm(result.float(), 2).max() < 1.3  # the polynomial's own peak is 1.2


@pytest.mark.parametrize(("max_norm", "expected"), [(10.0, [3.0, 4.0]), (1.0, [0.6, 0.8])])
def test_gradients_are_clipped_together_and_only_above_the_limit(max_norm, expected):
    first, second, unused = (torch.nn.Parameter(torch.zeros(())) for _ in range(3))
    first.grad, second.grad = torch.tensor(3.0), torch.tensor(4.0)
    clip_gradients(torch.optim.SGD([{"params": [first, unused]}, {"params": [second]}]), max_norm)
    assert [first.grad.item(), second.grad.item()] == pytest.approx(expected)
