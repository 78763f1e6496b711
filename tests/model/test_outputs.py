import torch
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from tests.model.helpers import NEEDS_NO_IDS, assert_close, assert_equal, make_model, random_ids


def test_the_outputs_are_the_stock_classes_or_tuples():
    model, ids = make_model(), random_ids(2, 3)
    output = model(ids, labels=ids)
    assert type(output) is CausalLMOutputWithPast
    assert type(model.model(ids)) is BaseModelOutputWithPast
    assert_equal(model(ids, labels=ids, use_cache=False, return_dict=False), (output.loss, output.logits))


def test_the_head_reads_the_backbone_directly():
    model, ids = make_model(), random_ids(2, 3)
    assert_equal(model.lm_head(model.base_model(ids).last_hidden_state), model(ids).logits)


def test_hidden_states_are_each_input_and_the_normed_output():
    model, ids = make_model().model, random_ids(2, 3)
    first, second, last = model(ids, output_hidden_states=True).hidden_states
    assert_equal((first, last), (model.embed_tokens(ids), model(ids).last_hidden_state))
    assert second.shape == first.shape


def test_a_block_runs_alone_and_continues_from_its_state():
    model, ids = make_model(**NEEDS_NO_IDS).model, random_ids(2, 6)
    output = model(ids, output_hidden_states=True, output_gates=True)
    inputs, expected, _ = output.hidden_states
    _, h, fast, p, *_ = model.layers[0](inputs[:, :4])
    hidden, h, fast, p, *gates = model.layers[0](inputs[:, 4:], h, fast, p)
    assert_close((hidden, (h, fast, p)), (expected[:, 4:], output.past_key_values.states[0]))
    assert_close(gates, [x[:, 4:] for x in output.gates[0]])


def test_every_linear_layer_is_called_so_that_adapters_apply():
    model, called = make_model(), set()
    linears = {module for module in model.modules() if isinstance(module, torch.nn.Linear)}
    for module in linears:
        module.register_forward_hook(lambda module, *_: called.add(module))
    model(random_ids(1, 3))
    assert called == linears
