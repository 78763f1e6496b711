"""A small model of bytes, and training settings under which two runs can be compared exactly."""

import torch

from tests.model.helpers import NO_ROLES, make_model

END = 256
TEXTS = ["ROMEO: But soft!", "JULIET: Ay me.", "O", "She speaks, yet she says nothing.", "café", "What of that?"]


def make_text_model(dtype=torch.float32, **overrides):
    return make_model(
        dtype=dtype, **NO_ROLES | {"vocab_size": 257, "eos_token_id": END, "pad_token_id": END} | overrides
    )


def training_settings(folder, **overrides):
    """Plain SGD without clipping, because Adam and clipping would both hide a wrongly scaled gradient."""
    return {
        "output_dir": str(folder),
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
    } | overrides


def logged_losses(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def mean_token_loss(model, documents):
    """The loss of documents that are each read alone."""
    sums = [model(ids, labels=ids, num_items_in_batch=1).loss for ids in (torch.tensor([x]) for x in documents)]
    return sum(sums) / sum(len(x) - 1 for x in documents)


def after_one_step(model, loss, learning_rate=0.1):
    """The weights that plain SGD gives."""
    names, weights = zip(*model.named_parameters(), strict=True)
    slopes = torch.autograd.grad(loss, weights)
    return {name: (x - learning_rate * slope).detach() for name, x, slope in zip(names, weights, slopes, strict=True)}
