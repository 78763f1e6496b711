"""A corpus as one run of tokens on the disk, of which only the part in use is ever in memory."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import IO, Self

import numpy as np
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus import cache
from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.encoding import encode_documents, plain_backend

_TOKENS_PER_READ = 2**20


@dataclass(frozen=True)
class Tokens:
    """A stretch of a token file. Slicing it reads nothing. `fingerprint` and `account` describe the whole file."""

    file: IO[bytes]
    dtype: np.dtype
    span: range
    fingerprint: str
    account: Account

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, span=self.span[part])

    @property
    def is_packed(self) -> bool:
        return self.account.documents > 1

    def read(self) -> np.ndarray:
        self.file.seek(self.span.start * self.dtype.itemsize)
        return np.frombuffer(self.file.read(len(self) * self.dtype.itemsize), self.dtype)

    def text_bytes(self) -> int:
        starts = range(0, len(self), _TOKENS_PER_READ)
        return sum(int(self[start : start + _TOKENS_PER_READ].read()["bytes"].sum()) for start in starts)

    def last_within(self, text_bytes: int) -> int:
        """How many tokens at the end cover no more than this much text."""
        count = 0
        for stop in range(len(self), 0, -_TOKENS_PER_READ):
            covered = np.cumsum(self[max(0, stop - _TOKENS_PER_READ) : stop].read()["bytes"][::-1], dtype=np.int64)
            count += int(np.searchsorted(covered, text_bytes, "right"))
            if (text_bytes := text_bytes - int(covered[-1])) < 0:
                break
        return count


def _first(count: int, parts: Iterable[np.ndarray], account: Account) -> Iterator[np.ndarray]:
    for part in parts:
        yield part[:count]
        if (count := count - len(part)) < 0:
            account.is_cut_short = True
            return


def _write(
    parts: Iterable[np.ndarray], limit: int | None, account: Account, write: Callable[[bytes], None]
) -> cache.Details:
    dtype = np.dtype([("id", np.uint8)])
    with tqdm(desc="reading", unit=" tokens", unit_scale=True, delay=3, leave=False, disable=None) as bar:
        for part in _first(limit or sys.maxsize, parts, account):
            write(part.tobytes())
            dtype = part.dtype
            account.tokens += len(part)
            account.bytes += int(part["bytes"].sum())
            account.documents += int(np.count_nonzero(part["starts"]))
            bar.update(len(part))
    return {"account": asdict(account), "dtype": dtype.descr}


def _tokens_in(entry: cache.Entry) -> Tokens:
    account, dtype = Account(**entry.details["account"]), np.dtype(list(map(tuple, entry.details["dtype"])))
    return Tokens(entry.file, dtype, range(account.tokens), entry.digest, account)


def store_tokens(parts: Iterable[np.ndarray], limit: int | None = None) -> Tokens:
    """An encoder's tokens, up to `limit`, in a file of this process's own."""
    return _tokens_in(cache.temporary(partial(_write, parts, limit, Account())))


def read_corpus(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, limit: int | None = None) -> Tokens:
    """A corpus's tokens, up to `limit`, from the cache if any process has read the same data in the same way."""
    account = Account(corpus.location, digest=corpus.digest)
    vocabulary = hashlib.sha256(plain_backend(tokenizer).to_str().encode()).hexdigest()
    make = partial(_write, encode_documents(corpus.documents(account), tokenizer), limit, account)
    tokens = _tokens_in(corpus.cached("tokens", [vocabulary, tokenizer.eos_token_id, limit], make))
    corpus.place_in(tokens.account)
    return tokens


def cached_tokens(fingerprint: str) -> Tokens | None:
    entry = cache.find("tokens", fingerprint)
    return _tokens_in(entry) if entry else None
