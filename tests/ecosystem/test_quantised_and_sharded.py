import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.kernels.cases import relative_error
from tests.model.helpers import TEXT_BLOCK, assert_close, gradients, make_model, random_ids


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("each_block", [True, False])
def test_a_checkpoint_loaded_in_bf16_trains_under_fully_shard(mesh, each_block, tmp_path):
    make_model(dtype=torch.float32, **TEXT_BLOCK).save_pretrained(tmp_path)
    model, plain = (AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).train() for _ in range(2))
    for module in [*model.model.layers[: 2 * each_block], model]:
        fully_shard(module, mesh=mesh)
    optimizer, ids = torch.optim.AdamW(model.parameters(), 0.05), random_ids(2, 9)
    loss = model(ids, labels=ids).loss
    actual = {name: x.full_tensor() for name, x in gradients(model, loss).items()}
    assert_close(actual, gradients(plain.bfloat16(), plain(ids, labels=ids).loss), torch.float32)
    optimizer.step()
    assert not torch.equal(model.model.layers[0].fast_lr.full_tensor(), plain.model.layers[0].fast_lr)
    assert model(ids, labels=ids).loss < loss


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "width", "more"),
    [
        (torch.float32, 128, {"surprise_proj", "address_proj", "mlp.up", "mlp.down"}),
        (torch.bfloat16, 64, {"surprise_proj", "address_proj", "mlp.up"}),
        (torch.float16, 96, set()),
    ],
)
def test_nf4_quantises_only_the_wide_layers_that_its_kernels_take(dtype, width, more, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model, ids = make_model(dtype=torch.float32, hidden_size=width, head_dim=32, **TEXT_BLOCK), random_ids(2, 9)
    model.save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, dtype=dtype, device_map="cpu")
    quantised = {name for name, x in loaded.model.layers[1].named_modules() if type(x) is bitsandbytes.nn.Linear4bit}
    assert quantised == {"out_proj"} | more
    assert relative_error(loaded(ids).logits, model(ids).logits) < 0.2
    assert loaded.generate(ids, max_new_tokens=2).shape == (2, 11)
