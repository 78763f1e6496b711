"""Scores tricore-books and the GPT-2 models on the test works and on BLiMP."""

import json
from pathlib import Path

from evaluation.command import run_command
from evaluation.records import Row, add_rows, provenance, read_rows
from training.books import copy_works, works
from tricore_hf import weights_digest
from tricore_hf.devices import pick_device
from tricore_hf.loading import load_model
from tricore_hf.train.evaluation import evaluate_model

MODELS = ("runs/books/tricore-books", "distilbert/distilgpt2", "openai-community/gpt2")
RECORDS_NAME = "books_scores.jsonl"
# The larger models get a sample, which keeps them to minutes on a CPU.
OPENING_CHARACTERS, PAIRS_PER_PARADIGM, CONTEXT = 100_000, 100, 1024


def blimp_accuracy(name: str, clone: Path, pairs: int | None) -> float:
    """lm-eval's BLiMP task, on the files of a clone. The paradigms are equally large, so one mean serves."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    lines = [x for file in sorted(clone.glob("data/*.jsonl")) for x in file.read_text("utf-8").splitlines()[:pairs]]
    rows = datasets.Dataset.from_list(
        [{"pair": [x["sentence_good"], x["sentence_bad"]]} for x in map(json.loads, lines)]
    )
    task = {"task": "pairs", "custom_dataset": lambda **_: datasets.DatasetDict(test=rows), "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "", "doc_to_target": 0, "doc_to_choice": "pair"}
    task |= {"metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]}
    model, tokenizer = load_model(name)
    scorer = HFLM(model, tokenizer=tokenizer, batch_size=64, max_length=CONTEXT)
    results = lm_eval.evaluate(scorer, TaskManager(include_defaults=False).load([task]), bootstrap_iters=0)
    return float(results["results"]["pairs"]["acc,none"])


def main(
    clone: Path,
    blimp: Path,
    output_dir: Path = Path("runs/books"),
    work_dir: Path = Path("runs/books"),
    models: tuple[str, ...] = MODELS,
) -> None:
    """Score each model, unless the records hold its scores.

    Args:
        clone: A clone of https://github.com/mlschmitt/classic-books-markdown.
        blimp: A clone of https://github.com/alexwarstadt/blimp.
        output_dir: The folder for the records.
        work_dir: The folder for the works.
        models: Which models to score. By default the one that `python -m training.books` saves, and two GPT-2s.
    """
    copy_works(clone, works("test"), test := work_dir / "text" / "test")
    openings, path = test.with_name("openings"), output_dir / RECORDS_NAME
    openings.mkdir(exist_ok=True)
    for work in test.glob("*/*.md"):
        (openings / work.name).write_text(work.read_text("utf-8")[:OPENING_CHARACTERS], "utf-8")
    for name in models:
        model, _ = load_model(name)
        row: Row = {"model": name, "weights_digest": weights_digest(model), "parameters": model.num_parameters()}
        if any(x["weights_digest"] == row["weights_digest"] for x in read_rows(path)):
            continue
        row["openings"] = evaluate_model(name, str(openings), context=CONTEXT)["bits_per_byte"]
        row["blimp_sample"] = blimp_accuracy(name, blimp, PAIRS_PER_PARADIGM)
        if model.config.model_type == "tricore":
            row["test"] = evaluate_model(name, str(test), context=CONTEXT)["bits_per_byte"]
            row["test_in_one_window"] = evaluate_model(name, str(test), context=10**6)["bits_per_byte"]
            row["blimp"] = blimp_accuracy(name, blimp, None)
        add_rows(path, [row | provenance(pick_device(), "lm_eval")], lambda x: x["model"])
        print(row)


if __name__ == "__main__":
    run_command("books.scores", main)
