"""The page that sets bedrock-tricore's published figures beside ours."""

import warnings
from pathlib import Path
from statistics import fmean

from scipy import stats

from evaluation.comparison import Comparison
from evaluation.pages import spread, write_page
from evaluation.study import published
from evaluation.study.definition import LABELS
from evaluation.study.tracks_report import read_tracks

_SLACK = 0.01  # of an accuracy
_VERDICTS = {True: "reproduced", False: "**not reproduced**"}


def judge_contrast(full: list[float], other: list[float], published_gap: float) -> tuple[str, str]:
    """Welch's test, and whether our gap is significant and at least half the published one."""
    if min(len(full), len(other)) < 2:
        return "one seed", "not tested"
    is_wide = fmean(full) - fmean(other) >= published_gap / 2
    if len(set(full)) == len(set(other)) == 1:
        return "no variance", _VERDICTS[is_wide]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # one constant arm is fine
        p = float(stats.ttest_ind(full, other, equal_var=False).pvalue)
    return f"p = {p:.2g}", _VERDICTS[is_wide and p < 0.05]


def _contrast(name: str, track: Comparison, arm: str) -> list[str]:
    full, ours, theirs = track.values("reference", scale=100), track.values(arm, scale=100), published.ACCURACY[name]
    scores = f"{theirs[arm]:.2f}", spread(ours)
    if arm != "reference":
        return [f"`{name}`", LABELS[arm], *scores, *judge_contrast(full, ours, theirs["reference"] - theirs[arm])]
    verdict = _VERDICTS[fmean(ours) >= theirs[arm] - 100 * _SLACK]
    return [f"`{name}`", "Full model", *scores, "", "not comparable: other data" if name == "source_code" else verdict]


def write(records: Path, page: Path) -> None:
    if not (tracks := {name: x for name, x in read_tracks(records).items() if x.runs("reference")}):
        return
    pairs = [(name, x, arm) for name, x in tracks.items() for arm in published.ACCURACY.get(name, ()) if x.runs(arm)]
    details = []
    for name, arm, metric, description, theirs in published.DETAILS:
        if name in tracks and (ours := tracks[name].values(arm, metric)):
            gap = fmean(ours) - theirs
            agrees = gap >= -_SLACK if metric.endswith("accuracy") else abs(gap) <= max(_SLACK, 0.1 * theirs)
            details.append([f"`{name}`", description, f"{theirs:.4g}", spread(ours, 4), _VERDICTS[agrees]])
    arms = ("default", "reference", "gpt2", "gpt2_long")
    perplexities = [
        [f"`{name}`", *(spread(tracks[name].values(arm, "perplexity")) for arm in arms), *theirs.values()]
        for name, theirs in published.PERPLEXITY.items()
        if name in tracks
    ]
    parts = {"contrasts": [_contrast(*pair) for pair in pairs], "details": details, "perplexities": perplexities}
    write_page(page, [row for _, x, arm in pairs for row in x.runs(arm)], tracks=tracks, **parts)
