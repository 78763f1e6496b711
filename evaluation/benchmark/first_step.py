"""Prints the seconds from a loaded checkpoint to its first token by the fast step. It is run as a fresh process."""

import sys

import torch

from evaluation.timing import seconds_of
from tricore_hf import TriCoreStream
from tricore_hf.decoding_tricore import replayed_logits
from tricore_hf.loading import load_weights

if __name__ == "__main__":
    model, token = load_weights(sys.argv[1]), torch.tensor([[0]])
    print(seconds_of(lambda: TriCoreStream(model).feed(token), model.device))
    if replayed_logits(model, token, TriCoreStream(model).cache) is None:
        sys.exit("The fast step is not in use.")
