import math

import numpy as np
import pytest
import torch

from tests.train.conftest import TEXT
from tricore_hf.data.text import read_text
from tricore_hf.train.optimizer import learning_rate
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import score_text

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "saved", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT[:-1]], ids=["bom", "crlf", "no-last-newline"]
)
def test_text_as_people_save_it_reads_as_the_clean_file(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved.encode())
    assert read_text(tmp_path / "a.txt").tobytes() == TEXT.encode()


def test_an_epoch_of_text_has_no_overlap_and_never_reaches_the_held_out_end(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 999 + "\n")
    source = load_source(Recipe(text=str(tmp_path / "a.txt"), context=10, batch_size=4))
    assert [len(source.splits[name]) for name in ("train", "validation")] == [900, 100]
    source.splits["train"] = np.arange(900)
    batches = [source.batch(step, slice(None), CPU) for step in range(66)]
    assert all(torch.equal(batch["targets"], batch["input_ids"] + 1) for batch in batches)
    epochs = torch.cat([batch["input_ids"] for batch in batches]).view(3, -1)
    assert [len(epoch.unique()) for epoch in epochs] == [880] * 3
    assert not torch.equal(epochs[0], epochs[1])


def test_track_batches_are_fresh_repeatable_and_never_held_out():
    source = load_source(Recipe.for_track("two_hop_small"))
    rows = torch.cat([source.batch(step, slice(None), CPU)["input_ids"] for step in range(70)])
    assert torch.equal(source.batch(3, slice(8, 16), CPU)["input_ids"], rows[3 * 64 + 8 : 3 * 64 + 16])
    rows = torch.cat([rows, *(source.task.held_out(split)["input_ids"] for split in ("validation", "test"))])
    assert len(rows.unique(dim=0)) == len(rows)


@pytest.mark.parametrize("context", [1, 7, 10, 500])
def test_every_token_but_the_first_is_scored_once(context):
    def predict(batch):
        return batch["targets"].clamp(min=0).float(), batch["input_ids"] + 1

    metrics = score_text(predict, np.arange(21), context)
    assert metrics["loss"] == pytest.approx(10.5)
    assert metrics["bits_per_byte"] == pytest.approx(10.5 / math.log(2))
    assert metrics["accuracy"] == 1


def test_the_rate_warms_up_then_follows_a_cosine():
    recipe = Recipe(track="infix", steps=100, warmup_fraction=0.2, learning_rate=2.0)
    assert [learning_rate(recipe, step) for step in (0, 19, 20, 60, 100)] == pytest.approx([0.1, 2, 2, 1, 0])
