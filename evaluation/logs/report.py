"""The page of the log study."""

from pathlib import Path
from statistics import fmean

from evaluation.pages import write_page
from evaluation.records import Row, read_rows


def write(records: Path, page: Path) -> None:
    if not (rows := read_rows(records / "logs.jsonl")):
        return
    views: dict[str, dict[str, list[Row]]] = {}
    for row in (x for x in rows if x["method"] != "rule"):
        views.setdefault(row["view"], {}).setdefault(row["method"], []).append(row)

    def winner(view: str, metric: str) -> str:
        return max(views[view], key=lambda method: fmean(x[metric] for x in views[view][method]))

    write_page(page, rows, views=views, winner=winner)
