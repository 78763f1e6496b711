"""Learns a byte-level BPE tokenizer from the training part of a corpus."""

from collections.abc import Callable, Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.cache import Details, cached
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.files import Document
from tricore_hf.data.tokenizers import END_OF_DOCUMENT, PAD, own_tokenizer

# No token crosses these: a word with its contraction and the character before it, up to three digits, punctuation with
# the line breaks after it, or white space.
_WORDS = r"[^\n\p{L}\p{N}]?[\p{L}\p{M}]+(?:['’]\p{L}+)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
_SNIPPET = 2**12  # characters
_SAMPLE_PER_ID, _SAMPLE_BOUNDS = 2**11, (2**23, 2**26)  # bytes


def _even_sample(documents: Iterable[Document], size: int, share: float, limit: int | None) -> list[str]:
    """Evenly spaced snippets, of at most `size` bytes in all, from the first `share` of the text's bytes.

    `limit` tokens cover at least as many bytes, less one for each document, so reading stops there.
    """
    kept: list[tuple[int, int, int, str]] = []  # its number, its first and last bytes, and the snippet
    number, stride, read, separators, kept_size = 0, 1, 0, 0, 0
    pieces = ((place == 0, piece) for document in documents for place, piece in enumerate(document))
    for is_first, piece in pieces:
        separators += is_first
        for start in range(0, len(piece), _SNIPPET):
            snippet = piece[start : start + _SNIPPET]
            length = len(snippet.encode())
            if number % stride == 0:
                kept.append((number, read, read + length, snippet))
                kept_size += length + 64  # Python's own cost, which counts for short rows
            number, read = number + 1, read + length
            if kept_size > size:
                stride *= 2
                kept = [x for x in kept if x[0] % stride == 0]
                kept_size = sum(stop - first + 64 for _, first, stop, _ in kept)
        if limit is not None and read + separators >= limit:
            read = min(read, limit - separators)
            break
    end = int(read * share)
    return [x.encode()[: end - first].decode(errors="ignore") for _, first, _, x in kept if first < end]


def _learn(snippets: list[str], size: int) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_DOCUMENT, PAD],
        initial_alphabet=as_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(snippets, trainer)
    return backend


def learn_from_snippets(snippets: list[str], size: int) -> PreTrainedTokenizerFast:
    return own_tokenizer(_learn(snippets, size))


def learn_tokenizer(corpus: Corpus, size: int, share: float = 1.0, limit: int | None = None) -> PreTrainedTokenizerFast:
    """A tokenizer of `size` ids, or of fewer if every word of the text has its own before that.

    Args:
        corpus: The text.
        size: The ids in all: 256 bytes, the end of a document, the pad and the merges.
        share: How much of the text, in bytes from its start, may be learned from.
        limit: The tokens after which the text ends.
    """

    def make(write: Callable[[bytes], None]) -> Details:
        sample_size = sorted([size * _SAMPLE_PER_ID, *_SAMPLE_BOUNDS])[1]
        write(_learn(_even_sample(corpus.documents(), sample_size, share, limit), size).to_str().encode())
        return {"location": corpus.location, "size": size}

    stamps = corpus.stamps()
    entry = cached("tokenizer", [corpus.digest, size, share, limit], make, lambda: corpus.stamps() == stamps)
    with entry.file as file:
        file.seek(0)
        return own_tokenizer(Tokenizer.from_str(file.read().decode()))
