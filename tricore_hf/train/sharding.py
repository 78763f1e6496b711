"""Shards a model with FSDP, and moves whole tensors into and out of its shards."""

import warnings
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from tricore_hf.train.models import blocks_of


def sharded(model: PreTrainedModel, accelerator: Accelerator) -> PreTrainedModel:
    """One FSDP2 unit for each block, and one for the rest.

    accelerate's own wrapping would round the decays to 16 bits, which autocast does not, and would free the head
    between the chunks of the loss.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not accelerator.is_fsdp2:
        raise ValueError("Only version 2 of FSDP is supported. Set fsdp_version: 2 in the launch config.")
    # The views are the gates, which nothing writes to.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPTriCoreBlock\) returned a view")
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, reshard_after_forward=accelerator.state.fsdp_plugin.reshard_after_forward)
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


def whole(tensor: Tensor) -> Tensor:
    """On the CPU, and gathered if FSDP has sharded it. Every process must call this."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().contiguous()


def placed_like(parameter: Any, tensor: Tensor) -> Tensor:
    tensor = tensor.to(parameter.device, copy=True)  # a copy, so that nothing keeps the file mapped
    if not hasattr(parameter, "full_tensor") or tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements)


def applied_to_whole(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """function(tensor), of the same shape. Each process gathers a sharded tensor, and keeps its shard of the result."""
    if not hasattr(tensor, "full_tensor"):
        return function(tensor)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(function(tensor.full_tensor()), tensor.device_mesh, tensor.placements, src_data_rank=None)


def unsharded(model: PreTrainedModel) -> PreTrainedModel:
    """FSDP changes the model's class and shards its weights, so a plain copy is what gets saved."""
    plain = AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
    plain.generation_config = model.generation_config
    return plain
