"""Run by torchrun: trains each recipe of a JSON file through `train`, stopping and resuming once on the way."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState

from tricore_hf.train import loop
from tricore_hf.train.interrupts import Interrupted
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.run import train

folder = Path(sys.argv[1])
Accelerator.end_training = lambda self: self.wait_for_everyone()  # the next run needs the process group too
plain_step, plain_stepper = loop.Training.step, loop.Stepper


def step_with_a_signal_to_one_process(training, index):
    if index == 1 and training.accelerator.process_index == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return plain_step(training, index)


def sharded_stepper(model, recipe, accelerator, *arguments):
    """accelerate offers FSDP only on GPUs, though torch runs it on CPUs too."""
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=True)
    stepper = plain_stepper(model, recipe, accelerator, *arguments)
    assert all(isinstance(x, torch.distributed.tensor.DTensor) for x in stepper.model.parameters())
    return stepper


loop.Training.step = step_with_a_signal_to_one_process
for name, values in json.loads((folder / "recipes.json").read_text()).items():
    loop.Stepper = sharded_stepper if name.startswith("fsdp") else plain_stepper
    stops = 0
    for _ in range(2):
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_CPU
        try:
            train(Recipe.from_dict(values), RunOptions(str(folder / name), resume=True, progress=False))
        except Interrupted:
            stops += 1
    assert stops == 1
torch.distributed.destroy_process_group()
