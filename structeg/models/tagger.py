"""A linear-chain tagger over sparse attributes, dense vectors or both."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from structeg.data.attributes import Named
from structeg.data.design import Block, Items, assemble, pad_columns
from structeg.data.features import Features, Numbering
from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.metrics import score_tags
from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.kernels.cpu import predict
from structeg.kernels.cpu.chain_examples import Chains
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.limits import LONGEST_SENTENCE
from structeg.models.base import Model, Output, in_use, largest, tokens_of, words_of
from structeg.models.storage import State, nest, unnest
from structeg.models.tagger_output import render
from structeg.tags import Tagging


@dataclass
class Form:
    """Which scores a tagger has."""

    transitions: bool = True
    ends: bool = True  # scores for the first and the last label
    constrained: bool = True  # to the sequences that the scheme allows
    stepwise: bool = False  # Each step has its own transition scores, as edge features and SMO need.
    inputs: int = 0  # the size of the dense vectors
    sharpness: float = 1.0  # Scores are multiplied by this to give probabilities.


class Tagger(Model):
    """The weights' rows are: token attributes, K for each step attribute, start and end, dense inputs.

    Step attribute 0 is the transitions. `tagging` is the user's scheme, and `labels` are in its explicit form.
    """

    kind = "tagger"
    formats = ("columns", "conllu", "jsonl", "text", "crfsuite", "svmhmm")

    def __init__(self, labels: list[str], tagging: Tagging, features: Features | Named | None, form: Form) -> None:
        self.labels, self.tagging, self.features, self.form = labels, tagging, features, form

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of token attributes and of step attributes."""
        if isinstance(self.features, Features):
            return len(self.features.tables["tokens"]), max(len(self.features.tables["steps"]), 1)
        return 0 if self.features is None else len(self.features), 1

    @property
    def shape(self) -> tuple[int, int]:
        tokens, steps = self.sizes
        return tokens + steps * len(self.labels) + 2 + self.form.inputs, len(self.labels)

    @property
    def transitions(self) -> Array:
        return self.weights[self.sizes[0] :][: len(self.labels)]

    def reader(self, lines: Lines, layout: Layout) -> Format:
        reader = self.open(lines, layout)
        if reader.has_attributes != isinstance(self.features, Named) or self.features is None:
            raise InputError(f"this model was trained on {self.layout.format or 'arrays'}, not on {layout.format}")
        if isinstance(self.features, Features):
            given = 0 if layout.format == "text" else len(layout.feature_columns)
            if given < self.features.columns - 1:
                raise InputError(f"this model needs {self.features.columns - 1} feature columns beside the tokens")
        return reader

    def checked(self, sentence: Any) -> Any:
        if self.features is None:
            return self._checked_vectors(sentence)
        tokens = tokens_of(sentence)
        if len(tokens) > LONGEST_SENTENCE:
            raise InputError(f"a sentence has {len(tokens):,} tokens, and the limit is {LONGEST_SENTENCE:,}")
        if isinstance(self.features, Named):
            return tokens
        if (count := self.features.columns) == 1:
            return [words_of(tokens)]
        if any(isinstance(token, str) or len(token) < count for token in tokens):
            raise InputError(f"this model takes each token as {count} strings: the word, then its feature columns")
        return [words_of(token[column] for token in tokens) for column in range(count)]

    def predict_checked(self, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != 1 or not isinstance(self.features, Named) or self.form.stepwise or self.form.inputs:
            return super().predict_checked(inputs)
        path = predict.best_chain(*self.features.look_up_few(inputs[0]), self.weights, self._tables[0])
        return [self.in_scheme([self.labels[k] for k in path.tolist()])]

    def prepare(self, inputs: Sequence[Any], min_count: int | None = None, dense: Array | None = None) -> Design:
        """With a `min_count`, the attributes that come so often are learned first."""
        steps = None
        if isinstance(self.features, Features):
            lengths, tokens, steps = self._templated(self.features, inputs, min_count)
            if self.encoder is not None and dense is None:
                dense = self.encoder.vectors([columns[0] for columns in inputs])
        else:
            lengths = np.array([len(sentence) for sentence in inputs])
            if self.features is None:
                tokens, dense = Items.constant(lengths.sum(), False), np.concatenate(inputs)
            elif min_count is None:
                tokens = self.features.look_up(chain.from_iterable(inputs))
            else:
                tokens = self.features.learn(chain.from_iterable(inputs), min_count)
        (attributes, step_attributes), count = self.sizes, len(self.labels)
        ones = np.ones(len(lengths), np.int64)
        step_counts = np.maximum(lengths - 1, 0) if self.form.stepwise else ones
        if steps is None:
            steps = Items.constant(step_counts.sum(), self.form.transitions)
        ends = Block(ones, Items.constant(len(lengths), self.form.ends), attributes + step_attributes * count, 2)
        return assemble([Block(lengths, tokens), Block(step_counts, steps, attributes, count), ends], count, dense)

    def chains(self, design: Design, gold: Array | None = None) -> Chains:
        starts = design.items[0]
        return Chains(starts, np.zeros(starts[-1], np.int64) if gold is None else gold, *self._tables)

    def paths(self, design: Design) -> Chains:
        """Chains that hold the best label numbers."""
        chains = self.chains(design)
        self._best(design, chains)
        return chains

    def decode(self, prepared: Design) -> list[list[str]]:
        chains = self.paths(prepared)
        names = list(map(self.labels.__getitem__, chains.labels.tolist()))
        return [self.in_scheme(names[begin:end]) for begin, end in pairwise(chains.starts.tolist())]

    def in_scheme(self, tags: list[str]) -> list[str]:
        """From the model's labels to the user's scheme."""
        return self.tagging.convert(tags) if self._converts else tags

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Any], strict: bool = False) -> dict[str, Any]:
        return score_tags([sentence.labels for sentence in sentences], predictions, self.tagging, strict)

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        gold = {label for sentence in sentences for label in sentence.labels if label is not None}
        if self.tagging.scheme is None:
            return sorted(gold.difference(self.labels))
        known = {self.tagging.role(label)[1] for label in self.labels}
        return sorted(label for label in gold if self.tagging.role(label)[1] not in known)

    def render(self, reader: Format, sentences: Sequence[Sentence], output: Output) -> str:
        return (
            super().render(reader, sentences, output) if output == Output() else render(self, reader, sentences, output)
        )

    def drop_unused(self) -> None:
        """Forget the named attributes whose weights are all 0. A smaller table is quicker to search."""
        if isinstance(self.features, Named):
            kept = in_use(self.weights, 0, len(self.features))
            self.weights = np.concatenate([self.weights[: len(kept)][kept], self.weights[len(kept) :]])
            self.features.keep(kept)

    def attribute_names(self, numbers: Array) -> list[str]:
        if isinstance(self.features, Features):
            return self.features.names("tokens", numbers)
        return [] if self.features is None else self.features.names(numbers)

    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        rows, columns = largest(self.weights[: self.sizes[0]], count)
        features = zip(self.attribute_names(rows), columns, self.weights[rows, columns])
        moves = zip(*largest(self.transitions, count))
        return {
            "features": [(name, self.labels[k], weight) for name, k, weight in features],
            "transitions": [(self.labels[i], self.labels[j], self.transitions[i, j]) for i, j in moves],
        }

    def _state(self) -> tuple[State, Array]:
        (attributes, steps), count = self.sizes, len(self.labels)
        kept = {"tokens": in_use(self.weights, 0, attributes), "steps": in_use(self.weights, attributes, steps, count)}
        kept["steps"][0] = True
        state: State = (
            {"scheme": self.tagging.scheme, "separator": self.tagging.separator, "form": asdict(self.form)},
            {},
        )
        if isinstance(self.features, Features):
            nest(
                "features",
                self.features.state(kept | {"steps": kept["steps"][: len(self.features.tables["steps"])]}),
                state,
            )
        elif self.features is not None:
            state[1]["attributes"] = self.features.packed(kept["tokens"])
        return state, np.concatenate([kept["tokens"], kept["steps"].repeat(count), np.ones(2 + self.form.inputs, bool)])

    @classmethod
    def _restore(cls, state: State) -> Self:
        settings, arrays = state
        features: Features | Named | None = None
        if "features" in settings:
            features = Features.restore(*unnest("features", state))
        elif "attributes" in arrays:
            features = Named(Numbering.unpack(arrays["attributes"]))
        tagging = Tagging(settings["scheme"], settings["separator"])
        return cls(settings["labels"], tagging, features, Form(**settings["form"]))

    @cached_property
    def _converts(self) -> bool:
        return self.tagging.explicit().scheme != self.tagging.scheme

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        count = len(self.labels)
        legal = np.zeros((count + 3, count))
        if self.form.constrained:
            legal[1:][~np.array(self.tagging.explicit().legal_moves(self.labels))] = -np.inf
        return pad_columns(legal, -np.inf), pad_columns(1 - np.eye(count), 0.0)

    def _templated(
        self, features: Features, inputs: Sequence[Any], min_count: int | None
    ) -> tuple[Array, Items, Items | None]:
        text = features.read(inputs, grow=min_count is not None)

        def found(name: str, anchors: Array) -> Items:
            table = features.tables[name]
            return table.look_up(text, anchors) if min_count is None else table.learn(text, anchors, min_count)

        has_edges = bool(features.tables["steps"].templates)
        return text.lengths, found("tokens", text.places()), found("steps", text.places(1)) if has_edges else None

    def _checked_vectors(self, sentence: Any) -> Array:
        try:
            vectors = np.asarray(sentence, np.float32)
        except (TypeError, ValueError):
            raise InputError("this model takes each sequence as an array [T, D] of numbers") from None
        vectors = vectors.reshape(0, self.form.inputs) if vectors.shape == (0,) else vectors
        if vectors.ndim != 2 or vectors.shape[1] != self.form.inputs:
            raise InputError(f"a sequence must have shape [T, {self.form.inputs}], got {list(vectors.shape)}")
        if not np.isfinite(vectors).all():
            raise InputError("a sequence holds NaN or inf")
        return vectors
