"""Set runs side by side."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser


def main(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("runs", nargs="+", help="The folders of finished runs.")
    parser.add_function_arguments(run, skip={"runs"})
    run(**parser.parse_args(arguments))


def run(
    runs: Sequence[str],
    *,
    twin: bool = False,
    output: str = "compare.png",
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Set runs side by side, in a table and in a plot of their loss against tokens and against time.

    Args:
        twin: Whether to first train a GPT-2 of the first run's size, on its data, in a folder beside it that ends in
            -twin. Repeating the command goes on with a stopped twin, and reuses a finished one.
        output: The picture to write. Its ending picks the format.
        overwrite: Whether to replace a picture that is not this command's own earlier output.
        device: Where to train the twin, such as cpu or cuda:1. By default a CUDA GPU if there is one.
    """
    from tricore_hf import comparison
    from tricore_hf.plotting import save
    from tricore_hf.train.files import check_output, output_file

    output = comparison.picture_name(output)
    check_output(output, "compare", overwrite)
    compared, notes = [comparison.read_run(name) for name in dict.fromkeys(runs)], []
    if twin:
        from tricore_hf.twin import train_twin, twin_notes

        other = comparison.read_run(train_twin(compared[0], device))
        notes = twin_notes(compared[0], other)
        compared += [other] * all(x.folder != other.folder for x in compared)
    print(comparison.table(compared))
    if notes := [*comparison.caveats(compared), *notes]:
        print("", *notes, sep="\n")
    with output_file(output, "compare", overwrite) as path:
        save(comparison.plot(compared), path)
    print(f"\nWrote {output}.")
