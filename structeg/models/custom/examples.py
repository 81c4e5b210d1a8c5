"""Sentences as the padded tensors that a user's network takes, and which of them make up a training batch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Subset

from structeg.arrays import Array, in_batches, ranges, starts_of
from structeg.io.sentences import Inputs, Sentence, words_in
from structeg.io.state import Json
from structeg.linear.matrix import FeatureMatrix
from structeg.models.base import Model
from structeg.models.custom.vocabulary import Vocabulary
from structeg.models.encoder.network import Subwords
from structeg.models.training_set import left_unseen
from structeg.nn.sparse import packed
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.conditioning import BatchEvidence
from structeg.structures.evidence import Evidence
from structeg.text.numbering import Numbering

_POOL = 50  # batches


class Gold(NamedTuple):
    """These are the labels of some sentences, with a row for each word."""

    sentences: Sequence[Sentence]
    labels: Array  # with −100 for what is unknown
    is_whole: Array  # for each sentence: whether its labels are a whole structure that the model can give
    evidence: Mapping[int, Evidence] = {}  # in training, by sentence, where the labels are incomplete
    completed: Array | None = None  # then also the labels, filled in in any way that agrees with the evidence
    is_chart: bool = False  # whether a word's row has an entry for each word, and so a batch's width

    @property
    def whole_labels(self) -> Array:
        """The labels for code that needs a whole structure for every sentence."""
        return self.labels if self.completed is None else self.completed


class Incomplete(NamedTuple):
    """A batch has this under `evidence` if some of its labels are incomplete."""

    completed: Tensor
    evidence: BatchEvidence


class TextExamples(Dataset[Json]):
    """Some sentences' inputs and labels by word, of which any can be taken as one batch.

    A batch's positions are words. After `add_subwords` they may be subwords, and a word then stands at its first one.
    """

    gold: Gold | None = None

    def __init__(self, model: Model, sentences: Sequence[Inputs], lengths: Array) -> None:
        self.model = model  # the `NetworkModel` that has made them
        self.sentences = sentences
        self.starts = starts_of(lengths)  # of each sentence's words
        self.lengths = lengths  # in positions
        self.positions = ranges(np.zeros_like(lengths), lengths)  # of each word
        self.by_word: dict[str, Array] = {}  # inputs that have one number for each word
        self.attributes: Array | None = None  # packed
        self.weights: Array | None = None  # of the sentences, unless all are 1
        self.ids: Array | None = None  # of the subwords
        self._spellings: Array | None = None  # of the distinct words

    def add_words(self, vocabulary: Vocabulary) -> None:
        """Give the batches `words` and `characters`."""
        distinct = Numbering()
        self._types = distinct.numbers(chain.from_iterable(map(words_in, self.sentences)))
        self.by_word["words"] = vocabulary.numbers(distinct)[self._types]
        self._spellings = vocabulary.spellings(distinct)
        self._spelled_lengths = np.count_nonzero(self._spellings, axis=1)

    def add_attributes(self, matrix: FeatureMatrix, height: int = 1) -> None:
        """Give the batches `attributes`, from a matrix whose first items are the words, with so many rows for each."""
        self.pointers = matrix.pointers[: self.starts[-1] + 1]
        used = slice(self.pointers[-1])
        self.attributes = packed(matrix.attributes[used] // height, matrix.values[used] if len(matrix.values) else None)

    def add_subwords(self, subwords: Subwords, as_positions: bool) -> None:
        """Give the batches an encoder's inputs. Unless subwords are the positions, `firsts` says where words begin."""
        pieces = list(subwords.pieces(list(map(words_in, self.sentences))))
        rows = [[*subwords.before, *(piece.id for word in text for piece in word), *subwords.after] for text in pieces]
        self.ids = np.fromiter(chain.from_iterable(rows), np.int64)
        self._id_starts = starts_of(np.array(list(map(len, rows))))
        within = [starts_of(np.array(list(map(len, text)), int))[:-1] for text in pieces]
        firsts = len(subwords.before) + np.concatenate(within)
        if as_positions:
            self.positions = firsts
            self.lengths = np.diff(self._id_starts)
        else:
            self.by_word["firsts"] = firsts

    def add_gold(self, gold: Gold) -> None:
        """Give the batches `labels`, and `weight` and `evidence` where the sentences have those."""
        self.gold = gold
        weights = np.array([sentence.weight for sentence in gold.sentences], np.float64)
        self.weights = None if (weights == 1).all() else weights

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Json:
        batch = self.__getitems__([range(len(self))[index]])
        return {name: value[0] for name, value in batch.items() if isinstance(value, Tensor)}

    def __getitems__(self, indices: Sequence[int] | Array) -> Json:
        """Return these sentences as one padded batch, which needs no collation."""
        chosen = np.asarray(indices)
        counts = self.starts[chosen + 1] - self.starts[chosen]
        words = ranges(self.starts[chosen], counts)
        shape = len(chosen), self.lengths[chosen].max()
        at = np.arange(len(chosen)).repeat(counts), self.positions[words]

        def padded(rows: Array, padding: int) -> Array:
            table = np.full((*shape, *rows.shape[1:]), padding, np.int64)
            table[at] = rows
            return table

        arrays = {name: padded(numbers[words], 0) for name, numbers in self.by_word.items()}
        arrays |= {"mask": padded(np.ones(len(words)), 0) > 0, "lengths": self.lengths[chosen].astype(np.int64)}
        if self._spellings is not None:
            types = self._types[words]
            arrays["characters"] = padded(self._spellings[types, : self._spelled_lengths[types].max(initial=1)], 0)
        if self.attributes is not None:
            arrays["attributes"] = self._attributes_of(words, shape, at)
        if self.ids is not None:
            arrays |= self._subwords_of(chosen)
        if self.weights is not None:
            arrays["weight"] = self.weights[chosen]
        batch: Json = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if (gold := self.gold) is None:
            return batch
        labels = gold.labels[words]
        batch["labels"] = torch.from_numpy(padded(labels[:, : shape[1]] if gold.is_chart else labels, IGNORED))
        evidence = [gold.evidence.get(index) for index in chosen.tolist()]
        if any(evidence):
            completed = torch.from_numpy(padded(gold.whole_labels[words], IGNORED))
            batch["evidence"] = Incomplete(completed, BatchEvidence.of(evidence))
        return batch

    def _attributes_of(self, words: Array, shape: tuple[int, int], at: tuple[Array, Array]) -> Array:
        """Return these words' attributes [B,T,F], with −1 for padding. `at` is each word's row and position."""
        assert self.attributes is not None
        sizes = self.pointers[words + 1] - self.pointers[words]
        table = np.full((*shape, sizes.max(initial=1)), -1)
        first_slots = (at[0] * shape[1] + at[1]) * table.shape[2]
        table.flat[ranges(first_slots, sizes)] = self.attributes[ranges(self.pointers[words], sizes)]
        return table

    def _subwords_of(self, chosen: Array) -> dict[str, Array]:
        """Return an encoder's inputs for these sentences."""
        assert self.ids is not None
        counts = self._id_starts[chosen + 1] - self._id_starts[chosen]
        is_subword = np.arange(counts.max()) < counts[:, None]
        ids = np.zeros(is_subword.shape, np.int64)
        ids[is_subword] = self.ids[ranges(self._id_starts[chosen], counts)]
        return {"input_ids": ids, "attention_mask": is_subword.astype(np.int64)}


def with_like_lengths(order: Array, lengths: Array, size: int) -> list[Array]:
    """Cut a random order of examples into batches of like length, which again come in random order.

    Examples are sorted only within a pool, so each epoch has other batches. A short batch comes last.
    """
    batches = []
    for begin in range(0, len(order), _POOL * size):
        pool = order[begin : begin + _POOL * size]
        places = np.argsort(lengths[pool], kind="stable")
        groups = [places[first : first + size] for first in range(0, len(pool), size)]
        groups.sort(key=lambda group: (len(group) < size, group[len(group) // 2]))
        batches += [pool[group] for group in groups]
    return batches


class LikeLengths(BatchSampler):
    """This batches a sampler's sentences by length. Under DDP, Lightning gives it each process's own sampler."""

    def __iter__(self) -> Iterator[list[int]]:
        sampler: Any = self.sampler
        examples = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source
        lengths = cast(TextExamples, examples).lengths
        order = np.fromiter(sampler, np.int64)
        for batch in with_like_lengths(order, lengths, self.batch_size):
            yield batch.tolist()


class WithoutHeldOut(Subset[Json]):
    """The training examples without a few that calibrate the model. `held_out` has those, in batches."""

    dataset: TextExamples

    def __init__(self, examples: TextExamples, batch_size: int) -> None:
        held_out = left_unseen(len(examples), seed=0)
        kept = np.setdiff1d(np.arange(len(examples)), held_out)
        super().__init__(examples, kept.tolist())
        self.lengths = examples.lengths[kept]
        self.held_out = in_batches(held_out[np.argsort(examples.lengths[held_out])], batch_size)
