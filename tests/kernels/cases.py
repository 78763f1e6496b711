"""Random operator calls, and the comparison of a backend with the oracle."""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import logsigmoid

from tests.kernels import oracle
from tricore_hf.backends_tricore import operators_for

OPERATORS = ["surprise_scan", "trace_scan", "memory"]
# Relative RMS error against the fp64 oracle on the same, already rounded, inputs.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Call:
    operator: str
    tensors: dict  # the differentiable arguments, in order
    events: torch.Tensor
    flags: tuple

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def map(self, function):
        return replace(self, tensors={name: function(x) for name, x in self.tensors.items()})

    def to(self, device):
        return replace(self.map(lambda x: x.to(device)), events=self.events.to(device))

    def tokens(self, start, stop):
        per_token = {n: x[:, start:stop] for n, x in self.tensors.items() if n not in NOT_PER_TOKEN}
        return replace(self.with_tensors(**per_token), events=self.events[:, start:stop])

    @property
    def arguments(self):
        return (*self.tensors.values(), self.events, *self.flags)


NOT_PER_TOKEN = {"decay", "log_decay", "hops", "state"}


def random_events(batch, length, pad=0.15, start=0.03, reset=0.1):
    def happens(probability, bit):
        return (torch.rand(batch, length) < probability) * bit

    events = happens(start, oracle.START) + happens(reset, oracle.RESET_TRACE)
    return torch.where(torch.rand(batch, length) < pad, oracle.PAD, events).to(torch.uint8)


def random_call(operator, batch=2, length=37, heads=2, size=16, hops=2, dtype=torch.float32, events=None, flag=True):
    exact = torch.promote_types(dtype, torch.float32)

    def normal(*shape):
        return torch.randn(shape, dtype=exact)

    per_head = (batch, length, heads)
    if operator == "surprise_scan":
        width = heads * size
        tensors = {
            "inputs": normal(batch, length, 2, width).to(dtype),
            "decay": (2 + normal(width)).sigmoid(),
            "state": normal(batch, width),
        }
    elif operator == "trace_scan":
        tensors = {
            "addresses": normal(batch, length, 4, heads, size).to(dtype),
            "gate": (2 * normal(*per_head)).sigmoid(),
            "state": oracle.unit(normal(batch, heads, size)),
        }
    else:
        tensors = {
            "write_keys": oracle.unit(normal(*per_head, size)).to(dtype),
            "values": (normal(*per_head, size) / size**0.5).to(dtype),
            "read_keys": oracle.unit(normal(*per_head, size)).to(dtype),
            "rate": normal(*per_head).sigmoid(),
            "log_decay": logsigmoid(4 + normal(heads)),
            "hops": 0.3 * normal(hops, heads, size, size) / size**0.5,
            "hop_weights": normal(batch, length, hops + 1).softmax(-1),
            "state": normal(batch, heads, size, size) / size,
        }
    events = torch.zeros(batch, length, dtype=torch.uint8) if events is None else events
    return Call(operator, tensors, events, () if operator == "trace_scan" else (flag,))


def run(call):
    return getattr(operators_for(call.events.device), call.operator)(*call.arguments)


def run_oracle(call):
    return getattr(oracle, call.operator)(*call.arguments)


def outputs_and_gradients(function, call, cotangents=None):
    call = call.map(lambda x: x.detach().requires_grad_())
    outputs = function(call)
    cotangents = cotangents or [torch.randn_like(x) for x in outputs]
    loss = sum((x * c.to(x)).sum() for x, c in zip(outputs, cotangents, strict=True))
    gradients = torch.autograd.grad(loss, list(call.tensors.values()), materialize_grads=True)
    results = {f"output {i}": x for i, x in enumerate(outputs)}
    return results | {f"gradient of {n}": g for n, g in zip(call.tensors, gradients, strict=True)}, cotangents


def relative_error(actual, expected):
    """Relative RMS error; absolute where the expected values are all but zero."""
    actual, expected = actual.detach().double(), expected.detach().double().to(actual.device)
    scale = expected.norm()
    return float((actual - expected).norm() / (scale if scale > 1e-9 else 1.0))


def assert_matches_oracle(call, device, function=run):
    """Outputs, final state and every gradient."""
    tolerance = TOLERANCE[next(iter(call.tensors.values())).dtype]
    call = call.to(device)
    actual, cotangents = outputs_and_gradients(function, call)
    expected, _ = outputs_and_gradients(run_oracle, call.map(torch.Tensor.double), cotangents)
    assert {n: x.shape for n, x in actual.items()} == {n: x.shape for n, x in expected.items()}
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error <= tolerance for error in errors.values()), errors
