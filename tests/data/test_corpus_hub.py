"""Dataset repositories, and the names that are taken for them."""

import pytest

from tests.data.test_corpus import DOCUMENTS, as_parquet, read, write
from tests.hub.stand_in import Repository, StandInHub
from tricore_hf.data.corpus.locations import absolute
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with StandInHub() as server:
        server.serve_this_process(monkeypatch, tmp_path / "home")
        monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
        yield server


@pytest.mark.parametrize("location", ["books", "data/books", "dta/a.txt", "dta/a.gz", "./dta/books", "a/b/c", "json"])
def test_a_mistyped_path_is_not_taken_for_a_dataset(hub, tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert absolute(location) == str(tmp_path / location)
    with pytest.raises(FileNotFoundError, match=f"No such file or folder: {location}"):
        read(location)


def test_an_empty_name_is_not_the_working_directory():
    with pytest.raises(ValueError, match="name of the text is empty"):
        read(absolute(""))


CARD = """---
configs:
- {config_name: plays, default: true, data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]}
- {config_name: poems, data_files: [{split: train, path: c.parquet}]}
---
"""
DATASET = {"README.md": CARD.encode(), "a.parquet": as_parquet(), "b.parquet": as_parquet(["b"])}
DATASET["c.parquet"] = as_parquet(["c"], "verse")


@pytest.mark.parametrize("on_hub", [True, False], ids=["hub", "folder"])
def test_a_dataset_is_read_by_config_and_split(hub, tmp_path, on_hub):
    hub.repositories["datasets/someone/books"] = Repository(DATASET)
    for name, content in DATASET.items():
        write(tmp_path / "books" / name, content)
    location = absolute("someone/books") if on_hub else tmp_path / "books"
    assert read(location) == DOCUMENTS
    assert read(location, split="test") == ["b"]
    assert read(location, config="poems") == ["c"]
    with pytest.raises(ValueError, match=r"books: .*\['train', 'test'\]"):
        read(location, split="dev")
    with pytest.raises(ValueError, match=r"books: .*\['plays', 'poems'\]"):
        read(location, config="novels")


def test_a_missing_dataset_is_named(hub):
    with pytest.raises(ValueError, match="someone/boks: there is no such file or folder, and the Hub has no such"):
        read("someone/boks")


def test_a_busy_hub_is_asked_again(hub, monkeypatch):
    hub.repositories["datasets/someone/books"] = Repository(DATASET)
    handler, refusals = hub.RequestHandlerClass, [429]
    answer = handler.do_GET
    monkeypatch.setattr(handler, "do_GET", lambda x: x._reply({}, refusals.pop()) if refusals else answer(x))
    assert read("someone/books") == DOCUMENTS
    assert not refusals


def test_the_account_names_the_dataset_and_a_new_commit_is_read_anew(hub):
    repository = hub.repositories["datasets/someone/books"] = Repository(dict(DATASET))
    recipe = Recipe(text="someone/books", validation_split="test", context=2)
    for held_out in ("first", "second"):
        repository.files["b.parquet"] = as_parquet([held_out])
        source = load_source(recipe)
        assert bytes(source.splits["test"].read()["id"].tolist()) == held_out.encode()
    parts = [source.account[x] for x in ("text", "validation_text")]
    assert [(x["hub_id"], x["revision"], x["config"], x["split"]) for x in parts] == [
        ("someone/books", repository.sha, "plays", split) for split in ("train", "test")
    ]
