"""What the tagger and the model of nested entities share: how they take tokens, and how gold tags mark spans."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, cast

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.examples import holds_rows_of_steps, read_frame, token_column_of, tokens_of, words_of
from structeg.io.formats import FORMATS
from structeg.io.layout import Layout, in_format
from structeg.io.lines import Origin
from structeg.io.sentences import Columns, Inputs, ProseInputs, Purpose, Sentence, Tags, columns_in, words_in
from structeg.io.state import Damaged, Json, ModelState, require
from structeg.limits import LONGEST_SENTENCE
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Anchors, Column, Features, columns_of
from structeg.linear.matrix import FeatureMatrix, Items, as_stored
from structeg.models.base import Model, Predicted, Prepared
from structeg.models.tagger.resources import Resources, as_numbers
from structeg.text.metrics import judged_spans, known_spans
from structeg.text.numbering import Encoded
from structeg.text.tags import IOB2, OUTSIDE, PLAIN, Span, Tagging, scheme_named

_ANCHORS = {"tokens": Anchors(places=1), "steps": Anchors(places=1)}
LEAST_RIVAL = 1e-5  # probability
ROUNDING = 1 - 1e-9  # on a threshold, so that rounding does not drop a span that lies exactly on it
_MOST_COLUMNS = 1000
_SPELLING = {"scheme": str | None, "separator": str, "suffixed": bool, "outside": str, "lower": bool}


class LabelOdds(NamedTuple):
    """A token's or a span's given label, with the model's probabilities of it and of its rivals."""

    text: str
    kind: str  # The empty one is no entity.
    probability: float
    rivals: list[tuple[str, float, bool]]  # each has its type, its probability, and whether only the type differs


class NamedTokens(NamedTuple):
    """The tokens of some sentences with their attributes' names, for explanations."""

    words: list[list[str]]
    matrix: FeatureMatrix | None  # None if a user's network gives the scores
    names: dict[int, str]  # by row of the weights
    rest: str | None  # what else the tokens' scores come from

    def attributes(self, sentence: int, t: int) -> list[tuple[str, float, int]]:
        """Return the name, the value and the first row of weights of each of a token's attributes."""
        if (matrix := self.matrix) is None:
            return []
        item = matrix.items[0, sentence] + t
        places = slice(*matrix.pointers[item : item + 2])
        values = matrix.values[places].tolist() if len(matrix.values) else repeat(1.0)
        word = self.words[sentence][t]
        return [
            (f"{word}: {self.names[row]}", value, row) for row, value in zip(matrix.attributes[places].tolist(), values)
        ]

    def with_rest(self, named: list[tuple[str, float]], whole: float) -> list[tuple[str, float]]:
        """Add one entry for what the named contributions leave of a score, if anything else has a part in it."""
        return named if self.rest is None else [*named, (self.rest, whole - sum(value for _, value in named))]


class TokenModel(Model[Prepared, Predicted]):
    """A model whose inputs are tokens, and whose gold tags mark spans."""

    has_extras = True
    features: Features | NamedAttributes | None
    resources: Resources

    @cached_property
    def columns(self) -> int:
        """The number of a token's columns, as users give it."""
        assert isinstance(self.features, Features)
        numeric = (numeric.column + 1 for numeric in self.resources.numeric)
        return max([self.features.columns - self.resources.added_columns, *numeric])

    @property
    def reads_documents(self) -> bool:
        return self.resources.context

    @property
    def token_attributes(self) -> int:
        if isinstance(self.features, Features):
            return len(self.features.tables["tokens"])
        return 0 if self.features is None else len(self.features)

    def check_layout(self, layout: Layout) -> None:
        has_attributes = FORMATS[str(layout.format)].has_attributes
        if self.features is None or has_attributes != isinstance(self.features, NamedAttributes):
            raise InputError(f"this model was trained on {self.layout.format or 'arrays'}, not on {layout.format}")
        if layout.scheme is not None and scheme_named(layout.scheme) != self.tagging.scheme:
            scheme = self.tagging.scheme or PLAIN
            raise InputError(f"this model was trained with the scheme {scheme}; for {layout.scheme}, train it again")
        if isinstance(self.features, Features):
            given = len(layout.input_columns) if FORMATS[str(layout.format)].has_columns else 0
            if given < self.columns - 1:
                raise InputError(f"this model needs {self.columns - 1} feature columns beside the tokens")

    def check_values(self, inputs: Inputs) -> None:
        for numeric in self.resources.numeric:
            as_numbers(columns_in(inputs)[numeric.column])

    def sentences_in(self, given: Iterable[object]) -> Iterable[object]:
        """Return the sentences in what Python gave. A DataFrame with a row for each token is read as in training."""
        layout = self.layout if self.layout.format == "columns" else in_format(self.layout, None)
        if not holds_rows_of_steps(given) or token_column_of(given, layout) is None:
            return super().sentences_in(given)
        sentences, _ = read_frame(given, Origin("the DataFrame"), layout, Purpose.LABEL)
        return [s.words if len(s.inputs) == 1 else list(zip(*s.inputs)) for s in sentences]

    def checked(self, sentence: object) -> Inputs:
        tokens = tokens_of(sentence)
        if len(tokens) > LONGEST_SENTENCE:
            raise InputError(f"a sentence has {len(tokens):,} tokens, and the limit is {LONGEST_SENTENCE:,}")
        if isinstance(self.features, NamedAttributes):
            return cast(Inputs, tokens)
        if (count := self.columns) == 1:
            return [words_of(tokens)]
        rows = [list(token) if isinstance(token, tuple | list | np.ndarray) else [] for token in tokens]
        if any(len(row) < count for row in rows):
            raise InputError(f"this model takes each token as {count} strings: the word, then its feature columns")
        numeric = {numeric.column for numeric in self.resources.numeric}
        columns = [words_of(str(row[n]) if n in numeric else row[n] for row in rows) for n in range(count)]
        self.check_values(columns)
        return columns

    def in_scheme(self, iob2: Tags) -> Tags:
        tags = self.tagging.of_spans(IOB2.spans([tag or OUTSIDE for tag in iob2]), len(iob2))
        return [None if given is None else converted for given, converted in zip(iob2, tags)]

    @property
    @abstractmethod
    def types(self) -> list[str]:
        """The types of its entities."""

    @abstractmethod
    def label_odds(self, sentences: Sequence[Sentence]) -> list[list[LabelOdds]]:
        """For each labelled token or span, return the probabilities of its given label and of the alternatives."""

    def judged_parts(self, sentence: Sentence, parts: list[Span]) -> tuple[list[Span], list[Span]]:
        return self._counted(sentence, parts, strict=False)

    def words_for_display(self, inputs: Inputs) -> list[str]:
        """Return a sentence's words, or else its tokens' numbers."""
        return words_in(inputs) if isinstance(self.features, Features) else [f"#{t + 1}" for t in range(len(inputs))]

    def named_tokens(self, inputs: Sequence[Inputs]) -> NamedTokens:
        words = list(map(self.words_for_display, inputs))
        if self.features is None:
            return NamedTokens(words, None, {}, "inputs")
        matrix = self._attributes_of(inputs)
        rows = np.unique(matrix.attributes[: matrix.pointers[matrix.items[0, -1]]])
        names = dict(zip(rows.tolist(), self.attribute_names(rows // matrix.heights[0])))
        sources = {"encoder": self.encoder, "word vectors": self.resources.vectors}
        rest = " and ".join(name for name, source in sources.items() if source is not None) or None
        return NamedTokens(words, matrix, names, rest)

    def attribute_names(self, numbers: Array) -> list[str]:
        if isinstance(self.features, Features):
            return self.features.names("tokens", numbers)
        return [] if self.features is None else self.features.names(numbers)

    def check_can_keep(self) -> None:
        pass

    def feature_settings(self) -> Json:
        templates = {"features": self.features.settings()} if isinstance(self.features, Features) else {}
        return super().feature_settings() | {"resources": self.resources.settings()} | templates

    @abstractmethod
    def _attributes_of(self, inputs: Sequence[Inputs]) -> FeatureMatrix:
        """Return the feature matrix, for which no encoder runs."""

    def _counted(self, sentence: Sentence, prediction: list[Span], strict: bool) -> tuple[list[Span], list[Span]]:
        """Return the gold spans, and those of the predicted ones that the labels can judge."""
        gold = marked_spans(sentence, self.tagging, strict)
        return gold, judged_spans(prediction, gold, sentence.labels, self.tagging, sentence.hints)

    def _templated(
        self, features: Features, inputs: Sequence[Inputs], min_count: int | None
    ) -> tuple[Array, Items, Items | None]:
        """Return the sentences' lengths, the tokens' attributes, and the steps' if there are edge features."""
        training = min_count is not None
        sentences = cast(Sequence[Columns], inputs)
        if isinstance(inputs, ProseInputs):
            lengths, columns = inputs.prose.firsts[1:] - inputs.prose.firsts[:-1], [Column(*inputs.prose.words)]
        else:
            lengths = np.array([len(sentence[0]) for sentence in sentences], np.int64)
            columns = columns_of(sentences, self.columns)
        text = features.read_columns(columns + self.resources.columns(inputs, training), lengths, grow=training)

        def found(name: str, anchors: Array) -> Items:
            table = features.tables[name]
            return table.look_up(text, anchors) if min_count is None else table.learn(text, anchors, min_count)

        tokens = self.resources.with_numbers(found("tokens", text.places()), features.tables["tokens"], sentences)
        steps = found("steps", text.places(1)) if features.tables["steps"].templates else None
        return text.lengths, tokens, steps

    def _vectors(self, inputs: Sequence[Inputs], given: Array | None) -> Array | None:
        """Return the words' dense inputs, if the model has any. Training has `given` them."""
        if given is not None:
            return given
        encoded = None if self.encoder is None else self.encoder.vectors(list(map(words_in, inputs)))
        return with_word_vectors(encoded, self.resources, inputs)

    def _token_state(self, tokens: Array, steps: Array) -> ModelState:
        """Return the saved state of the scheme, the resources, and the attributes that these masks keep."""
        state = ModelState({name: getattr(self.tagging, name) for name in _SPELLING}, {})
        state.nest("resources", self.resources.state())
        if isinstance(self.features, Features):
            kept = {"tokens": tokens, "steps": steps[: len(self.features.tables["steps"])]}
            state.nest("features", self.features.state(kept))
        elif self.features is not None:
            state.arrays["attributes"] = self.features.packed(tokens)
        return state

    @staticmethod
    def _from_token_state(state: ModelState) -> tuple[Tagging, Features | NamedAttributes | None, Resources]:
        """Restore and check the scheme, the features and the resources."""
        try:
            tagging = Tagging(**{name: state.setting(name, kind) for name, kind in _SPELLING.items()})
        except InputError as error:
            raise Damaged(str(error)) from None
        require(tagging.separator in ("-", "_"), "its tags' separator must be - or _")
        resources = Resources.restore(state.nested("resources"))
        if "features" not in state.settings:
            require(resources == Resources(), "its resources do not fit its features")
            return tagging, NamedAttributes.restore(state) if "attributes" in state.arrays else None, resources
        features = Features.restore(state.nested("features"), _ANCHORS, _MOST_COLUMNS)
        require(features.columns > resources.added_columns, "its resources do not fit its templates")
        require(all(0 < n.column < _MOST_COLUMNS for n in resources.numeric), "it has no such numeric column")
        return tagging, features, resources

    def _check_inputs(self, size: int) -> None:
        """Check that the size of the dense inputs matches the encoder and the word vectors."""
        sizes = [] if self.encoder is None else [self.encoder.size]
        sizes += [] if self.resources.vectors is None else [self.resources.vectors.inputs_size]
        if sizes:
            fits = isinstance(self.features, Features) and size == sum(sizes)
        else:
            fits = (self.features is None) == (size > 0)
        require(fits, "its dense inputs do not fit its features")


def encoded_words(inputs: Sequence[Inputs]) -> tuple[Encoded, Array]:
    """Return all the sentences' words, and how many each has."""
    if isinstance(inputs, ProseInputs):
        return inputs.prose.words, np.diff(inputs.prose.firsts)
    sentences = list(map(words_in, inputs))
    return Encoded.of(chain.from_iterable(sentences)), np.array(list(map(len, sentences)), np.int64)


def with_word_vectors(encoded: Array | None, resources: Resources, inputs: Sequence[Inputs]) -> Array | None:
    """Put the inputs from any word vectors beside those from any encoder."""
    if resources.vectors is None:
        return encoded
    of_words = resources.vectors.inputs(*encoded_words(inputs))
    return of_words if encoded is None else np.hstack([encoded, as_stored(of_words, encoded.dtype)])


def marked_spans(sentence: Sentence, tagging: Tagging, strict: bool = False) -> list[Span]:
    """Return the sentence's gold spans that are known in full."""
    read = tagging.strict_spans if strict else tagging.spans
    tagged = read([tag or tagging.outside for tag in sentence.labels])
    return [*known_spans(tagged, sentence.labels, tagging, sentence.hints), *sentence.untagged]
