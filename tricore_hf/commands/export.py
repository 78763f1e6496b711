"""Export a model to ONNX."""

import logging


def run(checkpoint: str, *, output: str = "model.onnx", overwrite: bool = False) -> None:
    """Export a graph that reads a prompt or a single token, with each layer's state as inputs and outputs.

    Args:
        checkpoint: A run, any TriCore folder or a Hub repository.
        output: The file to write. The weights of a very large model go beside it, in a file that ends in .data.
        overwrite: Whether to replace a file that is not this command's own earlier output.
    """
    from tricore_hf.loading import load_weights
    from tricore_hf.onnx import export_onnx
    from tricore_hf.train.files import check_output, output_file

    check_output(output, "export", overwrite)
    model = load_weights(checkpoint)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each torchvision operator that it lacks
    try:
        with output_file(output, "export", overwrite) as path:
            export_onnx(model, path)
    except ModuleNotFoundError as error:
        raise SystemExit(f"tricore export: error: {error}") from error
    print(f"Wrote {output}")
