import pytest
import torch

from tests.kernels.cases import OPERATORS, assert_matches_oracle, random_call, random_events, run
from tests.model.helpers import assert_equal
from tricore_hf import operators

every_operator = pytest.mark.parametrize("operator", OPERATORS)


def run_public(call):
    return getattr(operators, call.operator)(*call.arguments)


@every_operator
def test_they_match_the_oracle_on_the_chosen_backend(operator, device):
    call = random_call(operator, 1, 5, events=random_events(1, 5))
    assert_matches_oracle(call, device, run_public)
    assert_equal(run_public(call.to(device)), run(call.to(device)))


@every_operator
def test_the_defaults_are_a_zero_state_no_events_and_one_read(operator):
    call = random_call(operator, hops=0)
    required = {name: x for name, x in call.tensors.items() if name not in ("state", "hops", "hop_weights")}
    expected = run(call.with_tensors(state=0 * call.tensors["state"]))
    assert_equal(getattr(operators, operator)(**required), expected)


@every_operator
def test_16_bit_arguments_get_a_state_in_fp32_and_a_pad_hides_other_events(operator):
    call = random_call(operator, events=torch.full((2, 37), operators.PAD | operators.START)).map(torch.Tensor.bfloat16)
    assert_equal(run_public(call)[-1], call.tensors["state"].float())


@every_operator
def test_each_misshapen_argument_is_named(operator):
    call = random_call(operator)
    for name, x in call.tensors.items():
        with pytest.raises(ValueError, match=f"{name} must have the shape"):
            run_public(call.with_tensors(**{name: x[..., None]}))
        with pytest.raises(ValueError, match="must have the shape"):
            run_public(call.with_tensors(**{name: x[..., 1:]}))
    with pytest.raises(ValueError, match="events must hold the integers"):
        getattr(operators, operator)(*call.tensors.values(), call.events.bool())


def test_they_compile_as_one_graph():
    torch.compiler.reset()
    for call in map(random_call, OPERATORS):
        compiled = torch.compile(getattr(operators, call.operator), fullgraph=True, backend="eager")
        assert_equal(compiled(*call.arguments), run(call))
