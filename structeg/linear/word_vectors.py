"""Vectors for words: from a file of GloVe, word2vec or fastText, or from an encoder's table of pieces."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.lines import Lines
from structeg.io.state import ModelState, pack_strings, require
from structeg.kernels.jit import helper, kernel
from structeg.kernels.simd import LANES, load_some, splat, total
from structeg.kernels.vectors import first
from structeg.linear.features import saved_numbering
from structeg.text.numbering import Encoded, Memo, Numbering

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NORM = 3.0  # about half that of a token's sparse features
# These were chosen on the dev data of WNUT-17 and CrossNER.
_PIECES_NORM = 4.0
_COMPONENTS = 384
_CONTEXT_COMPONENTS = 64
_OTHER_CASES = 0.5  # the weight of a word in lower case, and of it with a capital
_NEIGHBOUR = 0.6
_SENTENCE = 1.5
_LONGEST_WORD = 100  # characters that are read


class Vectors(ABC):
    """A token's dense inputs are its word's vector, and parts of its two neighbours' and of its sentence's mean."""

    size: int
    context_size = 0  # of each of those parts

    @abstractmethod
    def vectors(self, words: Iterable[str]) -> Array:
        """Return the words' vectors in float32 [words, size]."""

    @property
    @abstractmethod
    def known_words(self) -> Iterable[str]:
        """The words for which a table by word should have a row."""

    @abstractmethod
    def state(self) -> ModelState: ...

    @property
    def inputs_size(self) -> int:
        return self.size + 3 * self.context_size

    def inputs(self, words: Encoded, lengths: Array) -> Array:
        """Return the inputs [tokens, inputs_size] of sentences that have these words and lengths."""
        vectors = self.vectors(words.strings)
        found = np.zeros((len(words.numbers), self.inputs_size), np.float32)
        found[:, : self.size] = vectors[words.numbers]
        context = np.ascontiguousarray(vectors[:, None, : self.context_size].repeat(3, 1))
        _add_context(context, words.numbers, lengths, found, self.size + self.context_size * np.arange(3))
        return found


class Folded:
    """It scores tokens under fixed weights [inputs_size, K], and multiplies each distinct word's vector only once."""

    def __init__(self, vectors: Vectors, weights: Array) -> None:
        self._vectors = vectors
        self._weights = np.zeros((vectors.size, 4, weights.shape[1]), np.float32)
        self._weights[:, 0] = weights[: vectors.size]
        self._weights[: vectors.context_size, 1:] = np.stack(np.split(weights[vectors.size :], 3), 1)
        self._memo = Memo(np.zeros((1, self._weights[0].size), np.float32))

    def scores(self, words: Encoded, lengths: Array) -> Array:
        """Return the product [tokens, K] of the tokens' inputs with the weights."""
        numbers, rows = self._memo.look_up(words.strings, self._fold)
        by_role = rows[numbers].reshape(len(numbers), *self._weights.shape[1:])
        found = by_role[:, 0].take(words.numbers, 0)
        _add_context(np.ascontiguousarray(by_role[:, 1:]), words.numbers, lengths, found, np.zeros(3, np.int64))
        return found

    def _fold(self, words: list[str]) -> Array:
        return self._vectors.vectors(words) @ self._weights.reshape(len(self._weights), -1)


@kernel
def _add_context(rows: Array, numbers: Array, lengths: Array, out: Array, columns: Array) -> None:
    """Add to each token the `rows` [words, 3, any] of the word before it, of the one after it, and of its sentence."""
    size = rows.shape[2]
    mean = np.empty(size, np.float32)
    end = 0
    for length in lengths:
        begin = end
        end += length
        mean[:] = 0
        for t in range(begin, end):
            for d in range(size):
                mean[d] += rows[numbers[t], 2, d] * _SENTENCE / length
        for t in range(begin, end):
            for d in range(size):
                out[t, columns[0] + d] += _NEIGHBOUR * rows[numbers[t - 1], 0, d] if t > begin else 0.0
                out[t, columns[1] + d] += _NEIGHBOUR * rows[numbers[t + 1], 1, d] if t + 1 < end else 0.0
                out[t, columns[2] + d] += mean[d]


def restored_vectors(state: ModelState) -> Vectors:
    return PieceVectors.restore(state) if "tokenizer" in state.arrays else WordVectors.restore(state)


class PieceVectors(Vectors):
    """A word's vector comes from its pieces' rows, so every word has one. The table is int8, times `scales`.

    The vector is the mean of the pieces, in three casings, along the table's first principal components.
    """

    def __init__(self, tokenizer: "Tokenizer", table: Array, scales: Array) -> None:
        self.tokenizer = tokenizer
        self.table = table
        self.scales = scales
        self.size = len(scales)
        self.context_size = min(self.size, _CONTEXT_COMPONENTS)
        tokenizer.encode_special_tokens = True  # The word "[SEP]" is text.

    @classmethod
    def of(cls, tokenizer: "Tokenizer", embeddings: Array) -> Self:
        """Take the principal components of an encoder's input embeddings."""
        centred = embeddings - embeddings.mean(0)
        _, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
        components = centred @ axes[:, ::-1][:, :_COMPONENTS].astype(np.float32)
        scales = np.abs(components).max(0).clip(min=1e-30) / np.float32(np.iinfo(np.int8).max)
        return cls(tokenizer, np.rint(components / scales).astype(np.int8), scales)

    @property
    def known_words(self) -> list[str]:
        """The words that are one piece."""
        pieces = self.tokenizer.decode_batch([[number] for number in range(self.tokenizer.get_vocab_size())])
        words = list(dict.fromkeys(piece.strip() for piece in pieces if piece.strip().isalnum()))
        return [word for word, parts in zip(words, self._pieces(words)) if len(parts) == 1]

    def vectors(self, words: Iterable[str]) -> Array:
        cases = Encoded.of(case for word in words for case in (word, word.lower(), word.capitalize()))
        pieces = self._pieces(cases.strings)
        numbers = np.fromiter(chain.from_iterable(pieces), np.int64)
        found = np.empty((len(cases.numbers) // 3, self.size), np.float32)
        _mix(self.table, self.scales, numbers, starts_of(list(map(len, pieces))), cases.numbers.reshape(-1, 3), found)
        return found

    def state(self) -> ModelState:
        tokenizer = np.frombuffer(self.tokenizer.to_str().encode(), np.uint8)
        return ModelState({}, {"tokenizer": tokenizer, "table": self.table, "scales": self.scales})

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError("this model's word vectors need a tokenizer: pip install tokenizers") from None
        tokenizer = Tokenizer.from_buffer(state.array("tokenizer", np.uint8, None).tobytes())
        scales = state.array("scales", np.float32, None)
        table = state.array("table", np.int8, None, len(scales))
        fits = max(tokenizer.get_vocab().values(), default=0) < len(table)
        require(fits and np.isfinite(scales).all(), "its table of pieces does not fit its tokenizer")
        return cls(tokenizer, table, scales)

    def _pieces(self, words: Sequence[str]) -> list[list[int]]:
        texts = [[word[:_LONGEST_WORD].encode(errors="replace").decode()] for word in words]
        return [
            encoding.ids
            for encoding in self.tokenizer.encode_batch_fast(texts, is_pretokenized=True, add_special_tokens=False)
        ]


@kernel
def _mix(table: Array, scales: Array, pieces: Array, starts: Array, cases: Array, out: Array) -> None:
    """Write each word's vector: the directions of its three `cases`, weighted and brought to one length."""
    direction = np.empty(len(scales), np.float32)
    for word in range(len(out)):
        out[word] = 0
        for case in range(3):
            direction[:] = 0
            for piece in pieces[starts[cases[word, case]] : starts[cases[word, case] + 1]]:
                for d in range(len(scales)):
                    direction[d] += table[piece, d] * scales[d]
            factor = np.float32((_OTHER_CASES if case else 1.0) / _length(direction))
            for d in range(len(scales)):
                out[word, d] += factor * direction[d]
        factor = np.float32(_PIECES_NORM / _length(out[word]))
        for d in range(len(scales)):
            out[word, d] *= factor


@helper
def _length(vector: Array) -> float:
    squares = splat(0.0)
    for d in range(0, len(vector), LANES):
        part = load_some(vector, (d,), first(len(vector) - d))
        squares += part * part
    return max(math.sqrt(total(squares)), 1e-30)


class WordVectors(Vectors):
    """Word vectors are a `table` of float16 [words + 1, D]. Its last row, of zeros, serves unknown words."""

    def __init__(self, words: Numbering, table: Array) -> None:
        self.words = words
        self.table = table
        self.size = table.shape[1]

    @classmethod
    def read(cls, lines: Lines) -> Self:
        """Read the vectors, centred and brought to one length. Of a word that comes twice, the first counts."""
        rows = (fields for line in lines if (fields := line.replace("\t", " ").rstrip(" ").split(" ")) != [""])
        opening = next(rows, [])
        has_header = len(opening) == 2 and all(field.isdecimal() for field in opening)
        size = int(opening[1]) if has_header else len(opening) - 1
        words = Numbering()
        vectors: list[Array] = []
        count = 0
        for fields in rows if has_header or not opening else chain([opening], rows):
            vector = _vector(lines, fields, size)
            count += 1
            if words[" ".join(fields[:-size])] == len(vectors):
                vectors.append(vector)
        if not vectors:
            raise InputError(f"{lines.name}: the file has no word vectors")
        if has_header and count != int(opening[0]):
            raise lines.error(f"the header promises {int(opening[0]):,} vectors, but the file has {count:,}", 1)
        table = np.array(vectors)
        if len(table) > size:  # Among fewer, the mean is no common direction but a part of each.
            table -= table.mean(0)
        table *= _NORM / np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-30)
        return cls(words, np.concatenate([table, np.zeros_like(table[:1])], dtype=np.float16))

    @property
    def known_words(self) -> Iterable[str]:
        return self.words

    def vectors(self, words: Iterable[str]) -> Array:
        """Return the words' vectors in float32 [words, D]. A word that is missing is looked for in lower case."""
        number = self.words.get
        return self.table[[number(word, number(word.lower(), -1)) for word in words]].astype(np.float32)

    def state(self) -> ModelState:
        return ModelState({}, {"words": pack_strings(self.words), "table": self.table})

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        words = saved_numbering(state, "words")
        table = state.array("table", np.float16, len(words) + 1, None)
        require(np.isfinite(table).all(), "its word vectors are not finite numbers")
        return cls(words, table)


def _vector(lines: Lines, fields: list[str], size: int) -> Array:
    """Parse a line's vector. Its word may hold spaces, but then must not end in a number."""
    too_many = len(fields) > size + 1 and fields[-size - 1].lstrip("-").replace(".", "", 1).isdecimal()
    try:
        vector = np.array(fields[-size:] if size else [], np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if too_many or len(fields) <= size or not len(vector) or not np.isfinite(vector).all():
        raise lines.error(
            f"expected a word and {size if size else 'its'} numbers, as in GloVe's or word2vec's text format"
        )
    return vector
