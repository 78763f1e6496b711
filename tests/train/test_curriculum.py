import pytest
import torch

from tricore_hf.train.loop import Training
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source

INFIX = Recipe.for_track("infix").changed(steps=10, batch_size=2)


def batches(recipe):
    source = load_source(recipe)
    return [source.batch(step, slice(None), torch.device("cpu"))["input_ids"] for step in range(recipe.steps)]


def test_the_stages_share_their_steps_and_then_the_plain_batches_follow():
    staged = batches(INFIX.changed(curriculum=[{"nops": 0}, {"nops": 2}], curriculum_fraction=0.6))
    assert [x.shape[1] for x in staged] == [60] * 3 + [70] * 3 + [80] * 4
    assert torch.equal(torch.cat(staged[6:]), torch.cat(batches(INFIX)[6:]))


def test_gpt2_has_positions_for_a_stage_that_is_longer_than_the_task():
    training = Training(INFIX.changed({"architecture": "gpt2"}, curriculum=[{"nops": 9}]))
    assert training.model.config.n_positions == 105


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"curriculum": [{"tier_size": 8}]}, "other tokens"),
        ({"curriculum": [{"nop": 0}]}, "no parameter 'nop'"),
        ({"curriculum": [{"nops": 0}], "curriculum_fraction": 0.0}, "curriculum_fraction must be"),
        ({"curriculum": [{"nops": 0}], "dataset": "tracks"}, "needs a synthetic track"),
        ({"curriculum": [{"nops": 0}], "track": "source_code"}, "needs a synthetic track"),
    ],
)
def test_impossible_curricula_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        INFIX.changed(**changes)


def test_infix_is_learned_without_roles():
    training = Training(load_recipe("no_roles_infix").changed(steps=100, evaluations=1))
    training.advance(training.progress_bar(visible=False))
    assert not training.model.config.has_roles
    assert training.progress.history[-1]["validation"]["accuracy"] >= 0.99
