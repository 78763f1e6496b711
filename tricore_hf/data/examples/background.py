"""Buries a prompt's sentences in running text, so that a model learns to keep the first and ignore the second."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import IO, NamedTuple, Self

import numpy as np

from tricore_hf.data.corpus import cache
from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.examples.rows import Example

# A sentence ends with its line, or with its mark and any closing quotes. The white space after it belongs to it.
_SENTENCE_END = re.compile(r"""(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bSt)[.!?]["'”’)\]*_]*\s+|\n\s*\n\s*""")
_WORD = re.compile(r"\w+")
_LONGEST_SENTENCE = 1024  # bytes; text without full stops is cut into such stretches
_SEARCHED_BYTES, _BLOCK = 2**25, 2**16  # how much background is searched for lookalikes, and in what stretches
_TYPICAL = 10  # times as frequent in the examples as in the background
_PER_WORD = 500  # lookalikes
_SPLICED_WORDS = (2, 12)  # the range of the words of a lookalike that a splice starts with


def sentences_of(text: str) -> list[str]:
    """They join up to the text again."""
    ends = [x.end() for x in _SENTENCE_END.finditer(text)]
    return [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True) if a < b]


def _spaced(sentence: str) -> str:
    return sentence if sentence[-1].isspace() else sentence + " "


@dataclass(frozen=True)
class Background:
    """A stretch of a corpus's UTF-8 text on the disk."""

    file: IO[bytes]
    span: range
    fingerprint: str
    account: Account

    @classmethod
    def read(cls, corpus: Corpus) -> Self:
        def make(write: Callable[[bytes], None]) -> cache.Details:
            account = Account(digest=corpus.digest)
            for document in corpus.documents(account):
                for piece in (x for part in (document, ["\n"]) for x in part):
                    write(data := piece.encode())
                    account.bytes += len(data)
                account.documents += 1
            return asdict(account)

        entry = corpus.cached("background", [], make)
        corpus.place_in(account := Account(**entry.details))
        return cls(entry.file, range(account.bytes), entry.digest, account)

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, span=self.span[part])

    def text(self) -> str:
        self.file.seek(self.span.start)
        return self.file.read(len(self)).decode(errors="ignore")  # a stretch may cut a character in two

    def sentences(self, start: int, size: int) -> Iterator[str]:
        """Consecutive sentences of at most `size` bytes in all, from the first whole one after byte `start`.

        At the end of the text they go on from its beginning.
        """
        unfinished, is_first = "", True
        while size > 0:
            stretch = self[start : start + min(_BLOCK, size + _LONGEST_SENTENCE)]
            start = (start + len(stretch)) % len(self)
            *whole, unfinished = sentences_of(unfinished + stretch.text()) or [""]
            for long in [*whole, unfinished] if len(unfinished) > _BLOCK or not whole else whole:
                for place in range(0, len(long), _LONGEST_SENTENCE):
                    sentence = _spaced(long[place : place + _LONGEST_SENTENCE])
                    if is_first:
                        is_first = False
                    elif (size := size - len(sentence.encode())) < 0:
                        return
                    else:
                        yield sentence
            unfinished = unfinished if whole and len(unfinished) <= _BLOCK else ""

    def sample(self, size: int) -> list[str]:
        """Evenly spaced stretches of about this many bytes in all."""
        step = max(_BLOCK, len(self) * _BLOCK // max(1, size))
        return [self[start : start + _BLOCK].text() for start in range(0, len(self), step)]


def find_lookalikes(background: Background, texts: Iterable[str]) -> list[list[str]]:
    """For each word that is far more frequent in the texts than in the background, some sentences that hold it.

    A model that has met `Mary` only in facts takes every `Mary` for one. These teach it the difference.
    """
    theirs = Counter(word for text in texts for word in _WORD.findall(text))
    blocks = background.sample(_SEARCHED_BYTES)
    ours = Counter(word for block in blocks for word in _WORD.findall(block))
    scale = _TYPICAL * theirs.total() / max(1, ours.total())
    found: dict[str, list[str]] = {x: [] for x, count in theirs.items() if count > scale * ours[x] > 0}
    # The blocks come in a scattered order, so that a common word's sentences are not all from the first book.
    for place in np.random.default_rng(0).permutation(len(blocks)):
        for sentence in sentences_of(blocks[place])[1:-1]:
            if len(sentence) <= _LONGEST_SENTENCE // 4:
                for word in found.keys() & _WORD.findall(sentence):
                    if len(found[word]) < _PER_WORD:
                        found[word].append(_spaced(sentence))
    return [x for x in found.values() if x]


def find_endings(texts: Iterable[str]) -> list[str]:
    """The ends of the texts' sentences, from each word but the first."""
    sentences = {x.strip() for text in texts for line in text.splitlines() for x in sentences_of(line)}
    return sorted({x[gap.start() :] + " " for x in sentences for gap in re.finditer(r" \S", x[:_LONGEST_SENTENCE])})


class Buried(NamedTuple):
    text: str
    background: np.ndarray  # where each stretch of background starts and stops in it, in turn


def bury(facts: Sequence[str], sentences: Sequence[str], random: np.random.Generator, gap: str = " ") -> Buried:
    """The facts in their order, each at a uniformly random boundary of the sentences.

    Each fact is followed by the white space that comes before it, or by `gap`. A newline gives it its own line.
    """
    parts, done = list[str](), 0  # stretches of background, and the facts between them
    for fact, place in zip(facts, np.sort(random.integers(len(sentences) + 1, size=len(facts))), strict=True):
        stretch, done, after = "".join(sentences[done:place]), place, gap
        if stretch and gap == "\n":
            stretch = stretch.rstrip(" ") + "\n" * (not stretch.endswith("\n"))
        elif place and gap != "\n" and (before := sentences[place - 1]).endswith("\n"):
            after = before[len(before.rstrip()) :]
        parts += [stretch, fact + after]
    parts.append("".join(sentences[done:]))
    text = "".join(parts).rstrip()
    return Buried(text, np.cumsum([0, *map(len, parts)]).clip(max=len(text)))


def _one_of[T](choices: Sequence[T], random: np.random.Generator) -> T:
    return choices[int(random.integers(len(choices)))]


@dataclass(frozen=True)
class Mixer:
    """Adds background to examples. A prompt's last line is its question, or else its last sentence, and stays last."""

    background: Background
    lookalikes: Sequence[Sequence[str]] = ()
    share: float = 0.0
    endings: Sequence[str] = ()
    spliced_share: float = 0.0

    def _lookalike(self, random: np.random.Generator) -> str:
        """A corpus has too few near misses to teach all that is not a fact. Splices make as many as are needed."""
        sentence = _one_of(_one_of(self.lookalikes, random), random)
        if self.endings and random.random() < self.spliced_share:
            return " ".join(sentence.split()[: int(random.integers(*_SPLICED_WORDS))]) + _one_of(self.endings, random)
        return sentence

    def _sentences(self, size: int, random: np.random.Generator) -> list[str]:
        alike, room = list[str](), self.share * size if self.lookalikes else 0
        while room > 0:
            sentence = self._lookalike(random)
            if (room := room - len(sentence)) > -len(sentence) / 2 and len(sentence) <= size:
                alike.append(sentence)
                size -= len(sentence)
        running = list(self.background.sentences(int(random.integers(len(self.background))), size))
        is_alike = random.permutation(len(running) + len(alike)) < len(alike)
        running.reverse()
        return [(alike if x else running).pop() for x in is_alike]

    def mix(self, example: Example, size: int, random: np.random.Generator) -> tuple[Example, Buried]:
        """The example with at most `size` bytes of background in the turn before its first completion."""
        if not (sentences := self._sentences(size, random)):
            return example, Buried("", np.zeros(0, int))
        place = next(i for i, turn in enumerate(example.turns) if turn.is_target) - 1
        text = example.turns[place].text
        if "\n" in text.rstrip():
            body = text.rstrip().rpartition("\n")[0]
            question = text[len(body) :]
        else:
            body = "".join(sentences_of(text)[:-1])
            question = " " + text[len(body) :]
        gap = "\n" if "\n" in body else " "
        facts = body.split("\n") if gap == "\n" else [x.strip() for x in sentences_of(body)]
        turns, buried = list(example.turns), bury(facts, sentences, random, gap)
        turns[place] = turns[place]._replace(text=buried.text + question)
        return example._replace(turns=turns), buried
