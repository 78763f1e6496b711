"""Takes one training step on a GPU, and compares it with the CPU's."""

import os

import torch

from tests.model.helpers import assert_close, gradients, make_model, random_ids

model, ids = make_model("cuda", torch.float32), random_ids(2, 9, "cuda")
actual = {name: x.cpu() for name, x in gradients(model, model(ids, labels=ids).loss).items()}
os.environ["TRICORE_BACKEND"] = "torch"
assert_close(actual, gradients(model.cpu(), model(ids.cpu(), labels=ids.cpu()).loss))
