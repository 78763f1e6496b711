"""Runs a model over held-out rows, a few at a time and shared between the processes."""

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional

from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.sources.base import Batch

_TOKENS_PER_CALL = {"cpu": 4096, "cuda": 65536}
_LOGITS_PER_CALL = 2**27


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # too few calls to repay compiling for their shapes
def predict(model: nn.Module, accelerator: Accelerator, batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss and the likeliest next token at each position that has a target, on the CPU of every process."""
    count, length = batch["input_ids"].shape
    head = accelerator.unwrap_model(model).get_output_embeddings()
    tokens = min(_TOKENS_PER_CALL.get(accelerator.device.type, 4096), _LOGITS_PER_CALL // head.out_features)
    per_process = max(1, min(tokens // length, -(-count // accelerator.num_processes)))
    was_training = model.training
    model.eval()
    losses, likeliest = [], []
    for start in range(0, count, per_process * accelerator.num_processes):
        # Every process must make the same calls, so the last row stands in for those past the end.
        rows = (start + accelerator.process_index * per_process + torch.arange(per_process)).clamp(max=count - 1)
        inputs = {name: x[rows].to(accelerator.device) for name, x in batch.items()}
        targets = inputs.pop("targets")
        scored = targets != IGNORED_LABEL
        with accelerator.autocast(), head.register_forward_pre_hook(lambda _, hidden, kept=scored: hidden[0][kept]):
            logits = model(**inputs, use_cache=False).logits.float()
        loss = functional.cross_entropy(logits, targets[scored], reduction="none")
        losses.append(accelerator.gather(loss.new_zeros(targets.shape).masked_scatter(scored, loss)).cpu())
        likeliest.append(
            accelerator.gather(torch.full_like(targets, -1).masked_scatter(scored, logits.argmax(-1))).cpu()
        )
    model.train(was_training)
    return torch.cat(losses)[:count], torch.cat(likeliest)[:count]
