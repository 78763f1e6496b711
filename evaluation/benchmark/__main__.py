"""Times TriCore beside its peers on this machine's device, and draws the results."""

import re
from operator import itemgetter
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from evaluation.benchmark import llama_cpp, report
from evaluation.benchmark.cases import CASES
from evaluation.benchmark.measuring import measure
from evaluation.command import run_command
from evaluation.pages import duration
from evaluation.records import DOCS, RESULTS, add_rows
from evaluation.timing import default_device


def main(output_dir: Path | None = None, only: str = "", budget: float = 2.0, redraw: bool = False) -> None:
    """Run the benchmark. Each case that is measured replaces its earlier rows.

    Args:
        output_dir: The folder for the rows and the report. By default the committed ones.
        only: A regular expression for the names of the cases to run, such as "prefill|generate".
        budget: About how many seconds to time each contender for. The cases of inference on a CPU take a third.
        redraw: Time nothing, and only draw the report from the rows.
    """
    records, device = output_dir or RESULTS, default_device()
    path = records / f"benchmark-{device.type}.jsonl"
    cases = [case for case in CASES[device.type] if re.search(only, case.name)]
    if not cases:
        raise ValueError(f"No case matches {only!r}. The cases are: {'; '.join(x.name for x in CASES[device.type])}.")
    for case in () if redraw else cases:
        if case.needs_llama_cpp and not llama_cpp.is_installed():
            print(f"{case.name}\n    Not measured: it needs {', '.join(llama_cpp.PROGRAMS)} on PATH.")
            continue
        rows = measure(case, device, budget)
        add_rows(path, rows, itemgetter("case"))
        print(case.name, *(f"{row['contender']} {duration(row['median'])}" for row in rows), sep="\n    ", flush=True)
    report.write(records, page := (DOCS if records.resolve() == RESULTS else records) / "performance.md")
    print(f"Wrote {page}")


if __name__ == "__main__":
    disable_progress_bar()
    run_command("benchmark", main)
