import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.model.helpers import (
    TEXT_BLOCK,
    VOCAB,
    assert_close,
    assert_equal,
    cache_after,
    gradients,
    make_model,
    random_ids,
)


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()  # a graph keeps the backend that it was traced with


def assert_compiled_equals_eager(device, compiler, **settings):
    model, ids = make_model(device, torch.float32, num_hidden_layers=1, **settings).train(), random_ids(2, 3, device)
    mask, positions = (torch.tensor(x, device=device) for x in ([[0, 1, 1], [1, 1, 1]], [[0, 0, 1], [0, 1, 0]]))

    def results(function):
        output = function(ids, mask, positions, labels=ids)
        cache = output.past_key_values
        return output.logits, cache.states, gradients(model, output.loss), cache.checksum

    compiled, eager = results(torch.compile(model, fullgraph=True, backend=compiler)), results(model)
    assert_close(compiled[:-1], eager[:-1])
    assert_equal(compiled[-1], eager[-1])


def test_one_graph_equals_eager_with_gradients(device):
    assert_compiled_equals_eager(device, "aot_eager")


def test_inductor_equals_eager_with_gradients():
    assert_compiled_equals_eager("cuda" if torch.cuda.is_available() else "cpu", "inductor", **TEXT_BLOCK)


@torch.no_grad()
def test_compiled_decoding_does_not_recompile_at_each_token():
    model, ids, counter = make_model(num_hidden_layers=1), random_ids(2, 9), CompileCounter()
    compiled, cache = torch.compile(model, fullgraph=True, backend=counter), cache_after(model, ids[:, :3])
    logits = [compiled(token, past_key_values=cache).logits for token in ids[:, 3:].clone().split(1, 1)]
    assert_close(torch.cat(logits, 1), model(ids).logits[:, 3:])
    assert cache.seen_tokens == 9
    assert counter.frame_count <= 2  # the second graph makes the number of tokens read symbolic


def test_a_compiled_model_names_an_id_outside_the_vocabulary():
    compiled = torch.compile(make_model(num_hidden_layers=1), fullgraph=True, backend="eager")
    compiled(torch.tensor([[3, 4]]))
    for outside in (VOCAB, -1):
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            compiled(torch.tensor([[3, outside]]))
