import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.solver import solve
from tricore_hf import discover_roles
from tricore_hf.data.tasks.chains import Chains
from tricore_hf.data.tasks.programs import Bytecode, Infix, Mutation
from tricore_hf.data.tasks.task import answers_of, stream_seed
from tricore_hf.data.tasks.tracks import get_task
from tricore_hf.data.tokenizers import task_tokenizer

# length, vocabulary, floor
PROTOCOLS = {
    "two_hop": (60, 64, 1 / 6),
    "bytecode": (80, 64, 0.2375),
    "three_hop": (56, 64, 0.25),
    "two_hop_small": (40, 64, 0.25),
    "infix": (80, 64, 0.25),
    "four_hop": (68, 96, 0.25),
    "mutation": (120, 64, 11 / 24),
    "eight_hop": (116, 160, 0.25),
}
every_track = pytest.mark.parametrize("track", PROTOCOLS)


def assert_labels_are_right(task, samples):
    names = task.token_names()
    for row, (ids, labels) in enumerate(
        zip(samples["input_ids"].tolist(), samples["targets"].roll(1, 1).tolist(), strict=True)
    ):
        solved = dict(list(solve([names[i] for i in ids]).items())[-task.queries :])
        assert {t - 1: names[x] for t, x in enumerate(labels) if x != -100} == {t: x for t, (x, _) in solved.items()}
        if "hot" in samples:
            earlier = [[names[i] for i in values if i >= 0] for values in samples["earlier_values"][row].tolist()]
            assert earlier == [values for _, values in solved.values()]
            assert task.rounds == 1 or samples["hot"][row].tolist() == [bool(values) for values in earlier]


@every_track
def test_labels_match_a_symbolic_solver(track):
    task = get_task(track)
    assert_labels_are_right(task, task.sample(50, seed=1))


@pytest.mark.gpu
@every_track
def test_generation_on_a_gpu(track):
    task = get_task(track)
    samples = task.sample(20, seed=1, device="cuda")
    assert all(x.is_cuda for x in samples.values())
    assert_labels_are_right(task, samples)


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 5), st.integers(1, 4), st.data())
def test_any_parameters_give_right_labels(depth, size, idle, queries, data):
    shared = {"queries": min(queries, size), "tier_size": data.draw(st.integers(size, 30))}
    programs = {"variables": size, "nops": idle, **shared}
    hot = data.draw(st.integers(1, size))
    for task in (
        Chains(hops=depth, chains=size, gap=2 * idle, **shared),
        Infix(**programs),
        Bytecode(**programs),
        Mutation(rounds=depth, hot=hot, **programs),
    ):
        samples = task.sample(3, seed=0)
        assert_labels_are_right(task, samples)
        assert task.guess(samples["input_ids"]).shape == answers_of(samples).shape


@every_track
def test_shape_and_floor(track):
    length, vocab_size, floor = PROTOCOLS[track]
    task = get_task(track)
    samples = task.sample(8000, seed=2)
    assert samples["input_ids"].shape == (8000, length)
    assert len(task_tokenizer(task)) == vocab_size
    assert (task.guess(samples["input_ids"]) == answers_of(samples)).float().mean() == pytest.approx(floor, abs=0.006)


@every_track
def test_position_does_not_stand_in_for_a_lookup(track):
    """Copying the token at any one earlier position scores no more than the floor."""
    samples = get_task(track).sample(4000, seed=3)
    first_query = int((samples["targets"][0] != -100).nonzero()[0]) + 1
    copied = samples["input_ids"][:, :first_query] == answers_of(samples)[:, :1]
    assert copied.float().mean(0).max() < PROTOCOLS[track][2] + 0.03


@every_track
def test_samples_depend_on_the_seed_alone(track):
    task = get_task(track)
    first = task.sample(4, seed=5)["input_ids"]
    torch.manual_seed(123)
    assert torch.equal(first, task.sample(4, seed=5)["input_ids"])
    assert not torch.equal(first, task.sample(4, seed=6)["input_ids"])


def test_streams_are_distinct_in_the_bits_that_torch_uses():
    seeds = [stream_seed(s, name, i) % 2**32 for s in range(5) for name in ("train", "test") for i in range(50)]
    assert len(set(seeds)) == len(seeds)


@every_track
def test_discovered_roles(track):
    holds = [59] if track in ("infix", "mutation") else []
    assert discover_roles(get_task(track).sample(64, seed=0)["input_ids"]) == {
        "no_write_token_ids": [0, *holds],
        "hold_trace_token_ids": holds,
        "reset_trace_token_ids": [0],
    }


@every_track
def test_tokenizer_round_trips_and_pads_with_no_grammar_token(track):
    task = get_task(track)
    tokenizer, ids = task_tokenizer(task), task.sample(200, seed=0)["input_ids"]
    assert tokenizer(tokenizer.decode(ids[0])).input_ids == ids[0].tolist()
    assert tokenizer.eos_token_id is None
    assert tokenizer.pad_token_id not in ids.flatten().tolist()


def test_programs_may_be_typed_without_spaces_around_punctuation():
    assert task_tokenizer(Mutation())("LET a1=v2;\nSET v2 = 3;;").input_ids == [60, 1, 59, 18, 0, 61, 18, 59, 35, 0, 0]


@pytest.mark.parametrize(
    ("track", "parameters", "cause"),
    [
        ("two_hop", {"gap": 3}, "even"),
        ("two_hop", {"chains": 50}, "tier_size"),
        ("mutation", {"hot": 9}, "hot"),
        ("mutation", {"nops": -1}, "nops"),
        ("mutation", {"gap": 4}, "no parameter 'gap'"),
        ("mutaton", {}, "no track 'mutaton'"),
    ],
)
def test_impossible_tasks_name_the_cause(track, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        get_task(track, parameters)
