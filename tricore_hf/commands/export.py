"""Export a model to ONNX."""

import logging
from typing import Literal


def run(
    checkpoint: str,
    *,
    output: str = "model.onnx",
    quantize: Literal["int8", "int4"] | None = None,
    overwrite: bool = False,
) -> None:
    """Export a graph that reads a prompt or a single token, with each layer's state as inputs and outputs.

    Args:
        checkpoint: A run, any TriCore folder or a Hub repository.
        output: The file to write. The weights of a very large model go beside it, in a file that ends in .data.
        quantize: Round the large matrices to 8 or 4 bits, for onnxruntime. The state and the gates stay in fp32.
        overwrite: Whether to replace a file that is not this command's own earlier output.
    """
    from tricore_hf.loading import load_weights
    from tricore_hf.onnx import export_onnx
    from tricore_hf.train.files import check_output, output_file

    check_output(output, "export", overwrite)
    model = load_weights(checkpoint, quantize=quantize)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each torchvision operator that it lacks
    try:
        with output_file(output, "export", overwrite) as path:
            export_onnx(model, path)
    except ModuleNotFoundError as error:
        raise SystemExit(f"tricore export: error: {error}") from error
    print(f"Wrote {output}")
