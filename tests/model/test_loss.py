import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from tests.model.helpers import VOCAB, assert_close, assert_equal, gradients, make_model, random_ids
from tricore_hf import loss_tricore


@pytest.fixture
def model():
    return make_model(dtype=torch.float32)


def some_ignored(ids, ignored=-100):
    return ids.masked_fill(torch.rand(ids.shape) < 0.4, ignored)


@pytest.mark.parametrize("options", [{}, {"ignore_index": -1}], ids=str)
def test_the_loss_is_the_mean_over_the_shifted_labels(model, options):
    ids = random_ids(3, 9)
    labels = some_ignored(ids, options.get("ignore_index", -100))
    output = model(ids, labels=labels, **options)
    assert_close(output.loss, cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], **options), torch.float32)


def test_labels_that_are_already_shifted(model):
    ids = random_ids(3, 9)
    labels = some_ignored(ids)
    shifted = pad(labels[:, 1:], (0, 1), value=-100)
    assert_equal(model(ids, labels=ids, shift_labels=shifted).loss, model(ids, labels=labels).loss)
    assert_equal(model(ids, shift_labels=shifted).loss, model(ids, labels=labels).loss)
    with pytest.raises(ValueError, match="shift_labels must have the input's shape"):
        model(ids, shift_labels=shifted.T)


def test_labels_may_be_int32_like_the_ids(model):
    ids = random_ids(2, 5)
    assert_equal(model(ids.int(), labels=ids.int()).loss, model(ids, labels=ids).loss)


def test_accumulated_steps_add_up_to_one_batch(model):
    ids = random_ids(4, 9)
    labels = some_ignored(ids)
    count = (labels[:, 1:] != -100).sum()
    parts = [model(ids[[row]], labels=labels[[row]], num_items_in_batch=count).loss for row in range(4)]
    assert_close(sum(parts), model(ids, labels=labels).loss, torch.float32)


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)], ids=repr)
def test_a_batch_with_every_label_ignored_has_zero_loss_and_gradients(model, count):
    loss = model(random_ids(2, 4), labels=torch.full((2, 4), -100), num_items_in_batch=count).loss
    assert loss == 0
    assert not any(x.any() for x in gradients(model, loss).values())


@pytest.mark.parametrize(("kept", "positions"), [(2, [3, 4]), (9, range(5)), (torch.tensor([3, 0]), [3, 0])])
def test_logits_to_keep_changes_only_which_logits_come_back(model, kept, positions):
    ids = random_ids(2, 5)
    whole, part = model(ids, labels=ids), model(ids, labels=ids, logits_to_keep=kept)
    assert_close((part.loss, part.logits), (whole.loss, whole.logits[:, list(positions)]), torch.float32)


def test_every_parameter_gets_a_gradient(model):
    ids = random_ids(2, 12)
    assert [name for name, x in gradients(model, model(ids, labels=ids).loss).items() if not x.any()] == []


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "autocast"])
def test_a_training_step_never_waits_for_the_gpu(backend, mixed, monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", backend)
    model, ids = make_model("cuda", torch.float32, head_dim=16).train(), random_ids(2, 600, "cuda")
    mask, positions = ids != 5, torch.arange(600, device="cuda")[None] % 250

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            loss = model(ids, mask, positions, labels=ids).loss
        loss.backward()

    step()  # compiling a kernel may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("logits_to_keep", [0, 1])
def test_a_large_vocabulary_is_scored_in_chunks_with_the_same_result(monkeypatch, logits_to_keep):
    model, ids = make_model(dtype=torch.float32), random_ids(3, 11)
    labels = ids.masked_fill(ids < 3, -100)
    whole = model(ids, labels=labels).loss
    expected = gradients(model, whole)

    monkeypatch.setattr(loss_tricore, "LOGITS_PER_CHUNK", 4 * VOCAB)
    kept_rows = []

    def note(tensor):
        if tensor.shape[-1:] == (VOCAB,) and tensor.grad_fn is not None and "LogSoftmax" in tensor.grad_fn.name():
            kept_rows.append(len(tensor))
        return tensor

    scored_rows = []
    score = model.loss_function
    model.loss_function = lambda logits, *args, **kwargs: (
        scored_rows.append(len(logits)) or score(logits, *args, **kwargs)
    )
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        chunked = model(ids, labels=labels, logits_to_keep=logits_to_keep).loss
    rows = int((labels[:, 1:] != -100).sum()) if logits_to_keep else 33  # the head skips unlabelled rows
    assert scored_rows == [len(chunk) for chunk in torch.arange(rows).split(4)]
    assert kept_rows == []
    assert_close(chunked, whole)
    assert_close(gradients(model, chunked), expected)
