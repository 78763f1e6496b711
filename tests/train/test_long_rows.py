"""Long rows in pieces, and text whose state is carried from one window to the next."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.model.helpers import assert_close, assert_equal, make_model, random_ids
from tricore_hf import TriCoreCache
from tricore_hf.decoding_tricore import flatten, unflatten
from tricore_hf.train.loop import Training
from tricore_hf.train.pieces import backward_in_pieces
from tricore_hf.train.presets import make_recipe

SMALL = {"hidden_size": 16, "num_heads": 2, "num_hidden_layers": 2, "fast_decay_init": 30.0}


def on_text(text_file, **options):
    return Training(make_recipe(text=str(text_file), model=SMALL, batch_size=4, optimizer="adamw", **options))


def test_pieces_have_the_gradients_of_one_graph_with_the_same_dropout():
    model, ids = make_model(dropout=0.3, lookback=True, fast_decay_init=30).train(), random_ids(1, 50)
    targets = torch.full_like(ids, -100).index_fill(1, torch.tensor([30, 49]), 5)

    def forward(piece, state):
        cache, count = TriCoreCache(unflatten(state)), {"num_items_in_batch": 2}
        return model(piece["input_ids"], shift_labels=piece["targets"], cache=cache, **count).loss, flatten(
            cache.states
        )

    torch.manual_seed(0)
    total, state = 0, ()
    for piece in zip(ids.split(8, 1), targets.split(8, 1), strict=True):
        loss, state = forward(dict(zip(("input_ids", "targets"), piece, strict=True)), state)
        total += loss
    expected, next_draw = torch.autograd.grad(4 * total, list(model.parameters())), torch.rand(1)
    torch.manual_seed(0)
    batch = {"input_ids": ids, "targets": targets}
    loss, _ = backward_in_pieces(batch, 8, forward, lambda x: 4 * x, lambda _: torch.enable_grad())
    assert_close([loss, *(x.grad for x in model.parameters())], [total, *expected], torch.float32)
    assert_equal(torch.rand(1), next_draw)


def test_what_is_kept_for_the_backward_pass_does_not_grow_with_the_row(text_file):
    class Kept:
        now = most = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Kept.now += tensor.nbytes
            Kept.most = max(Kept.most, Kept.now)

        def __del__(self):
            Kept.now -= self.tensor.nbytes

    def most_kept(**options):
        training, Kept.most = on_text(text_file, **options), 0
        with torch.autograd.graph.saved_tensors_hooks(Kept, lambda x: x.tensor):
            training.step(0)
        return Kept.most

    short = most_kept(context=32)
    assert most_kept(context=512, piece_length=32) < 1.1 * short < most_kept(context=512) / 5


@pytest.mark.parametrize("options", [{}, {"piece_length": 5, "gradient_accumulation_steps": 2}], ids=str)
def test_carried_windows_have_the_losses_of_one_long_row(text_file, options):
    training = on_text(text_file, context=16, carry_windows=2, **options)
    batches = [training.source.batch(step, slice(None), torch.device("cpu")) for step in range(4)]
    assert [x["position_ids"][:, 0].tolist() for x in batches[1:3]] == [[1, 1, 0, 0], [0, 0, 1, 1]]
    assert_equal(batches[1]["input_ids"][:2, 0], batches[0]["targets"][:2, -1])
    ids, targets, positions = (torch.cat([x[name] for x in batches], 1) for name in batches[0])
    logits = training.model(ids, position_ids=positions).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").view(4, 4, 16).mean((0, 2))
    torch.testing.assert_close(torch.stack([training.stepper(x, 0.0) for x in batches]), expected, rtol=0, atol=2e-6)


def test_a_resumed_run_goes_on_from_its_carried_state(train, before_step, run, tmp_path):
    train("--carry_windows=4", "--output_dir", tmp_path / "whole")
    before_step(4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        train("--carry_windows=4")
    train("--resume")
    assert_equal(*(load_file(x / "model.safetensors") for x in (run, tmp_path / "whole")))
