"""Export a model's decoding step to ONNX."""

import logging

from tricore_hf.loading import load_model
from tricore_hf.onnx import export_onnx


def run(checkpoint: str, *, output: str = "model.onnx") -> None:
    """Export the step that reads one token, with each layer's state as inputs and outputs.

    Args:
        checkpoint: A run's folder or a Hub repository.
        output: The file to write.
    """
    model, _ = load_model(checkpoint, "cpu")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each torchvision operator that it lacks
    try:
        export_onnx(model, output)
    except ModuleNotFoundError as error:
        raise SystemExit(f"tricore export: error: {error}") from error
    print(f"Wrote {output}")
