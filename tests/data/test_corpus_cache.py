"""Tokens are made once, and what the cache holds is never wrong."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.test_corpus import write
from tests.data.test_corpus_tokens import fixed_tokenizer
from tricore_hf.data.corpus import cache, tokens
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.tokenizers import text_tokenizer

TEXT = "In the beginning.\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path, folder):
    return write(tmp_path / "a.txt", TEXT)


@pytest.fixture
def writes(monkeypatch):
    """One item for each time that a corpus is tokenised."""
    calls, plain = [], tokens._write
    monkeypatch.setattr(tokens, "_write", lambda *x: calls.append(time.sleep(0.02)) or plain(*x))
    return calls


def text_of(path, tokenizer=None, limit=None):
    tokenizer = text_tokenizer(tokenizer)
    return tokenizer.decode(tokens.read_corpus(Corpus(str(path)), tokenizer, limit).read()["id"].tolist())


def test_the_key_is_the_content_the_tokenizer_and_the_limit(path, tmp_path, writes):
    assert [text_of(x) for x in (path, path, write(tmp_path / "copy.txt", TEXT))] == [TEXT] * 3
    assert len(writes) == 1
    assert (text_of(path, fixed_tokenizer(tmp_path / "tokenizer")), text_of(path, limit=2)) == (TEXT, "In")
    before = path.stat()
    write(path, TEXT.upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(path) == TEXT.upper()


def test_readers_that_start_together_tokenise_once(path, writes):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text_of, [path] * 4)) == [TEXT] * 4
    assert len(writes) == 1


def test_only_the_owner_can_read_it(path, folder):
    text_of(path)
    assert {x.suffix for x in folder.iterdir()} >= {".data", ".json"}
    assert not any(x.stat().st_mode & 0o077 for x in (folder, *folder.iterdir()))


@pytest.mark.parametrize("suffix", [".data", ".json"])
@pytest.mark.parametrize(
    "damage",
    [None, lambda x: b"", lambda x: x[:-4], lambda x: x.replace(b"I", b"O").replace(b'"tokens": 18', b'"tokens": 11')],
    ids=["deleted", "emptied", "cut", "changed"],
)
def test_a_damaged_entry_is_made_again(path, folder, writes, suffix, damage):
    text_of(path)
    (file,) = folder.glob(f"*{suffix}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert text_of(path) == text_of(path) == TEXT
    assert len(writes) == 2


def test_deleting_the_cache_does_not_stop_a_run(path, folder):
    def make(write):
        shutil.rmtree(folder)
        write(b"data")
        return {}

    read = tokens.read_corpus(Corpus(str(path)), text_tokenizer(None))
    entry = cache.cached("tokens", "another", make)
    entry.file.seek(0)
    assert (entry.file.read(), bytes(read.read()["id"].tolist())) == (b"data", TEXT.encode())


def test_a_full_disk_is_named_and_leaves_nothing(path, folder, monkeypatch):
    create = cache._create

    def on_a_full_disk(path):
        def fail(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        file = create(path)
        file.write = fail
        return file

    with monkeypatch.context() as patch:
        patch.setattr(cache, "_create", on_a_full_disk)
        with pytest.raises(OSError, match=f"Cannot keep the tokens in {folder}: .*No space.*TRICORE_CACHE"):
            text_of(path)
    assert {x.suffix for x in folder.iterdir()} <= {".lock"}
    assert text_of(path) == TEXT


def test_a_run_goes_on_where_no_cache_can_be_made(path, monkeypatch, caplog):
    monkeypatch.setenv("TRICORE_CACHE", str(path / "below a file"))
    assert text_of(path) == TEXT
    assert "Nothing is cached" in caplog.text


def test_a_file_that_changes_while_it_is_read_is_not_cached(path, monkeypatch):
    plain = tokens._write
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "_write", lambda *x: write(path, TEXT + "More.\n") and plain(*x))
        assert text_of(path) == TEXT + "More.\n"
    assert text_of(write(path, TEXT)) == TEXT


def test_old_entries_and_leftovers_go_and_other_files_stay(path, folder):
    text_of(path)
    old = [*folder.glob("*.data"), *folder.glob("*.json"), write(folder / f"tokens-{'0' * 32}.partial", "killed")]
    text_of(path, limit=3)
    kept = {*folder.glob("*.data"), write(folder / "mine.data", "mine")} - set(old)
    os.utime(old[1], (0, 0))
    text_of(path, limit=2)
    assert not any(x.exists() for x in old)
    assert all(x.exists() for x in kept)
