"""The page of the decode profile."""

from pathlib import Path

from evaluation.pages import write_page
from evaluation.records import read_rows
from tricore_hf.plotting import panels, save, style

_DECODERS = {
    "stream": ("TriCoreStream", style("tricore")),
    "tricore": ("TriCore, eager", style("tricore", 1)),
    "gpt2": ("GPT-2, eager", style("gpt2")),
}


def write(records: Path, page: Path) -> None:
    paths = sorted(records.glob("decode-*.jsonl"))
    if not (profiles := [read_rows(x) for x in [x for x in paths if "smoke" not in x.name] or paths]):
        return
    figure, every = panels(2, len(profiles))
    for rows, (state, latency) in zip(profiles, every.reshape(-1, 2), strict=True):
        for model, (label, look) in _DECODERS.items():
            contexts, sizes, seconds = (
                [x[y] for x in rows if x["model"] == model] for y in ("context", "bytes", "median")
            )
            state.plot(contexts, sizes, **look)
            latency.plot(contexts, seconds, label=label, **look)
        state.set(xscale="log", yscale="log", xlabel="Context, tokens", ylabel="State, bytes")
        latency.set(xscale="log", yscale="log", xlabel="Context, tokens", ylabel="Seconds per token")
    save(figure, page.with_suffix(".png"))
    write_page(page, [], profiles=profiles)
