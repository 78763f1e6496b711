import pytest
import torch
from datasets import load_dataset
from huggingface_hub import DatasetCard

from tests.data.test_mqar import assert_keys_are_asked_once
from tests.data.test_tasks import assert_labels_are_right
from tricore_hf.cli import main
from tricore_hf.data.builders import load_track
from tricore_hf.data.source_code import python_source
from tricore_hf.data.tasks.tracks import TRACKS, get_task
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record
from tricore_hf.train.sources import load_source


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracks")
    main(["data", "--output_dir", str(folder), "--train_size", "3000"])
    return str(folder)


@pytest.mark.parametrize("track", [name for name, track in TRACKS.items() if track])
def test_plain_load_dataset_reads_right_and_disjoint_splits(exported, track):
    dataset = load_dataset(exported, track)
    assert dataset.num_rows == {"train": 3000, "validation": 256, "test": 2048}
    assert len({text for split in dataset.values() for text in split["text"]}) == 3000 + 256 + 2048
    assert dataset["test"][:]["input_ids"] == get_task(track).held_out("test")["input_ids"].tolist()
    check = assert_keys_are_asked_once if track == "mqar" else assert_labels_are_right
    rows = dataset["train"].with_format("torch")[:20]
    check(get_task(track), rows | {"targets": rows["labels"].roll(-1, 1)})


def test_source_code_rows_follow_the_text_and_no_row_crosses_a_cut(exported):
    stored = load_source(Recipe.for_track("source_code").changed(dataset=exported)).splits
    for name, tokens in python_source().items():
        assert stored[name].read()["id"].tolist() == tokens[: len(tokens) // 96 * 96].tolist()


def test_the_card_lists_every_track(exported):
    assert [x["config_name"] for x in DatasetCard.load(f"{exported}/README.md").data.configs] == list(TRACKS)


def test_streaming_gives_the_stored_rows_without_making_them_all(exported, tmp_path):
    stream = load_track("mutation", streaming=True, train_size=10**12, cache_dir=str(tmp_path))["train"]
    assert list(stream.take(5)) == list(load_dataset(exported, "mutation")["train"].take(5))


def test_the_cache_never_serves_rows_of_other_settings(tmp_path):
    def first_row(**settings):
        return load_track("two_hop", **{"train_size": 2, "cache_dir": str(tmp_path)} | settings)["train"][0]["text"]

    assert first_row() == first_row() == first_row(train_size=3)
    assert first_row(seed=1) != first_row()
    assert len(first_row(task={"gap": 0}).split()) == 44


def test_training_on_an_exported_dataset(exported, tmp_path):
    main(["train", "--track=infix", f"--dataset={exported}", "--steps=80", f"--output_dir={tmp_path}", "--progress=no"])
    assert read_record(tmp_path)["metrics"]["accuracy"] > 0.9
    source = load_source(Recipe.for_track("infix").changed(dataset=exported, batch_size=50))
    epoch = torch.cat([source.batch(step, slice(None), torch.device("cpu"))["input_ids"] for step in range(60)])
    assert sorted(epoch.tolist()) == sorted(load_dataset(exported, "infix")["train"][:]["input_ids"])


@pytest.mark.parametrize("task", [{"nops": 9}, {"tier_size": 12}, {"variables": 5, "nops": 2}])
def test_a_dataset_of_another_task_is_refused(exported, task):
    with pytest.raises(ValueError, match="exported with"):
        load_source(Recipe.for_track("infix").changed(dataset=exported, task=task))


def test_export_never_writes_among_other_files(exported):
    with pytest.raises(SystemExit, match="not empty"):
        main(["data", "--output_dir", exported])
