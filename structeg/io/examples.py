"""Labelled examples in memory, read into the sentences that a file would give."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from structeg.errors import InputError
from structeg.io.formats.base import UNKNOWN, Layout, Sentence, check_length, in_format
from structeg.io.formats.cluener import CluenerFormat, CluenerRecord
from structeg.io.formats.gliner import GlinerFormat, GlinerParser
from structeg.io.formats.records import (
    Record,
    RecordParser,
    learned_from_records,
    row_weight,
    vectors_of,
    with_label_form,
)
from structeg.io.formats.span_records import SpanRecord, as_span_record
from structeg.io.formats.treebank import Arc, arc_of, read_trees
from structeg.io.frames import holds_rows_of_steps, read_frame
from structeg.io.lines import Origin
from structeg.io.signals import is_signal, signal_labels
from structeg.io.table import as_vectors
from structeg.text.splitting import SurfaceToken, Written


class Examples(Origin):
    """A collection of examples, to be read once. Like lines, they count from 1."""

    def __init__(self, name: str, examples: object) -> None:
        super().__init__(name, prefix="the option ")
        if isinstance(examples, Mapping):
            hint = f"; choose one of {', '.join(map(repr, examples))}"[:100]
            raise InputError(f"{name} must be a path or a collection of examples, got {type(examples).__name__}{hint}")
        if not isinstance(examples, Iterable) or isinstance(examples, bytes):
            raise InputError(f"{name} must be a path or a collection of examples, got {examples!r:.60}")
        self.schema = getattr(examples, "features", None)  # A Hugging Face data set names its numbered tags there.
        self.given: Any = examples

    def __iter__(self) -> Iterator[Any]:
        rows = self.given.to_dict("records") if hasattr(self.given, "iterrows") else self.given
        for self.number, example in enumerate(rows, 1):
            yield example

    def place(self, number: int) -> str:
        return f"{self.name}, example {number} (index {number - 1})"

    def names_of(self, key: int | str) -> Sequence[str]:
        """The names that the data set gives to the numbers in a column, if any."""
        column = self.schema.get(key) if isinstance(self.schema, Mapping) else None
        return getattr(getattr(column, "feature", column), "names", None) or ()

    def weight_of(self, example: object, read: Sequence[object]) -> float:
        return row_weight(example, read, self) if isinstance(example, Mapping) else 1.0

    def pair(self, example: object, form: str) -> list[object]:
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise self.error(f"an example must be {form}, got {example!r:.60}")
        return list(example)

    def as_list(self, values: object, name: str) -> list[object]:
        if not isinstance(listed := plain(values), list):
            raise self.error(f"the {name} must be a list, got {values!r:.60}")
        return listed


# Each reader gives the sentences, and the layout for a model that is trained on them.
ExampleReader = Callable[[Examples, Layout], tuple[list[Sentence], Layout]]


def read_tagged(examples: Examples, layout: Layout) -> tuple[list[Sentence], Layout]:
    """(tokens, tags), or rows as in JSON Lines. A token is a string, a tuple of strings, or a dict of attributes.

    Or (text, spans), or rows as the formats of spans have them. Or signals: (vectors, tags). Or a DataFrame with a
    row for each token or step.
    """
    if holds_rows_of_steps(examples.given):
        return read_frame(examples.given, examples, layout, labelled=True)
    sentences: list[Sentence] = []
    learned = None
    for example in examples:
        found, own = _tagged(examples, example, learned if learned and learned.format == "table" else layout, learned)
        if not any(sentence.length for sentence in found):
            continue
        learned = learned or own
        if _token_form(own) != _token_form(learned):
            raise examples.error(f"its tokens are {_token_form(own)}, and those before it {_token_form(learned)}")
        sentences += found
    return sentences, learned_from_records(learned or layout, sentences, examples)


def read_bracketed(examples: Examples, layout: Layout) -> tuple[list[Sentence], Layout]:
    """Bracketed trees as strings, or rows that hold one under `tree`."""
    sentences = []
    for example in examples:
        key = layout.label_column or "tree"
        text = example.get(key) if isinstance(example, Mapping) else example
        if not isinstance(text, str):
            raise examples.error(f"an example must be a bracketed tree, or a row with one as tree, got {example!r:.60}")
        weight = examples.weight_of(example, [key])
        for number, written in read_trees(text.splitlines(), examples):
            tree = written.cleaned()
            sentences.append(Sentence([tree.words], tree, number, len(tree.words), weight=weight))
    return sentences, Layout("trees")


def read_arcs(examples: Examples, layout: Layout) -> tuple[list[Sentence], Layout]:
    """(words, arcs) with a (head, relation, part of speech) for each word, or rows with CoNLL-U's names for those."""
    sentences = []
    for example in examples:
        if isinstance(example, Mapping):
            words = examples.as_list(example.get(layout.token_column or "tokens"), "tokens")
            arcs: list[object] = list(zip(*(_named_column(examples, example, key, len(words)) for key in _ARC_KEYS)))
        else:
            given_words, given_arcs = examples.pair(
                example, "(words, arcs), or a row with tokens, head, deprel and upos"
            )
            words = examples.as_list(given_words, "words")
            arcs = examples.as_list(given_arcs, "arcs")
        if len(words) != len(arcs):
            raise examples.error(f"there are {len(words)} words but {len(arcs)} arcs")
        sentence = RecordParser(examples, Layout()).sentence({"tokens": words}, labelled=False)
        sentence.weight = examples.weight_of(example, [layout.token_column or "tokens", "text", *_ARC_KEYS])
        if isinstance(example, Mapping) and isinstance(text := example.get("text"), str):
            sentence.written = Written(text, [SurfaceToken(word, (word,)) for word in sentence.inputs[0]], False)
        sentence.labels = [read_arc(examples, arc, word, len(words)) for word, arc in enumerate(arcs, 1)]
        sentences.append(sentence)
    return sentences, Layout("conllu")


def read_classified(examples: Examples, layout: Layout) -> tuple[list[Sentence], Layout]:
    """(attributes, label), or rows with `features` and `label`. Attributes are a dict, or a list of numbers."""
    sentences = []
    width = layout.width
    for example in examples:
        key = layout.label_column or "label"
        features = layout.token_column or "features"
        weight = examples.weight_of(example, [features, key])
        if isinstance(example, Mapping):
            example = example.get(features), example.get(key)
        attributes, label = examples.pair(example, "(attributes, label), or a row with features and label")
        named = replace(layout, label_column=None, label_names=layout.label_names or examples.names_of(key))
        labels = RecordParser(examples, named).tags({"tags": plain([label])}, 1)
        token = examples.checking(functools.partial(attributes_of, width=width), attributes)
        if not isinstance(attributes, Mapping):
            width = len(examples.as_list(attributes, "features"))
        sentences.append(Sentence([token], labels, examples.number, 1, weight=weight))
    return sentences, Layout("libsvm", width=width)


def attributes_of(example: object, width: int | None) -> Mapping[object, object]:
    """A classifier's input as a dict. A list holds `width` numbers, which are named from 1, as in LIBSVM."""
    if isinstance(example, Mapping):
        return example
    values = plain(example)
    if not isinstance(values, list) or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise InputError(
            f"a classifier takes each example as a dict from index to value, or a list of numbers, got {example!r:.60}"
        )
    if width not in (None, len(values)):
        raise InputError(f"there are {len(values)} features, and the training data has {width}")
    return {str(index): float(value) for index, value in enumerate(values, 1) if value}


_ARC_KEYS = ("head", "deprel", "upos")


def plain(value: object) -> object:
    """With Python's lists and numbers in place of tuples, arrays and tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [item if type(item) in (str, int) else plain(item) for item in value]
    return value


def _tagged(examples: Examples, example: Any, layout: Layout, earlier: Layout | None) -> tuple[list[Sentence], Layout]:
    """Read one example, and return its layout too. `earlier` is that of the examples before it."""
    is_row = isinstance(example, Mapping)
    first = example[0] if isinstance(example, tuple | list) and example else None
    vectors = vectors_of(example, layout) if is_row else first
    is_among_words = earlier is not None and earlier.format != "table" and isinstance(vectors, list)
    if is_signal(vectors) and not (is_among_words and np.ndim(vectors[0]) == 0):  # type: ignore[index]
        return _tagged_signal(examples, example, vectors, layout)
    if is_row:
        example = {key: plain(value) if hasattr(value, "tolist") else value for key, value in example.items()}
    elif isinstance(first, str):
        example = plain(example)
    if GlinerFormat.takes(example, layout):
        return [GlinerParser(examples, layout).sentence(example, labelled=True)], replace(layout, format="gliner")
    if (record := as_span_record(example, layout)) is not None:
        if layout.inner_columns:
            raise examples.error("spans have one label_column, and no list of them")
        dialect = CluenerRecord if CluenerFormat.takes(record, layout) else SpanRecord
        as_python = replace(layout, offsets=layout.offsets or "characters")
        return list(dialect(record, as_python, examples).sentences(labelled=True)), replace(layout, format="spans")
    sentence, own = (_tagged_row if is_row else _tagged_pair)(examples, example, layout)
    return [sentence], own


def _tagged_signal(examples: Examples, example: Any, given: Any, layout: Layout) -> tuple[list[Sentence], Layout]:
    """The first DataFrame's columns are the features."""
    layout = replace(layout, format="table")
    if hasattr(given, "iterrows") and not layout.input_columns:
        layout = replace(layout, feature_columns=list(map(str, given.columns)))
    vectors = examples.checking(lambda steps: as_vectors(steps, layout), given)
    sentence = Sentence(vectors, None, examples.number, len(vectors))
    parser = RecordParser(examples, replace(layout, label_column=None))
    row = example if isinstance(example, Mapping) else {"tags": examples.pair(example, "(vectors, tags)")[1]}
    key = str(parser.label_key(row))
    tags = examples.as_list(row.get(key), "tags")
    if len(tags) != len(vectors):
        raise examples.error(f"there are {len(vectors)} steps but {len(tags)} tags")
    if set(map(type, tags)) <= {str, int, float, type(None)}:
        sentence.labels = signal_labels(np.array(tags, object), layout)
        sentence.weight = examples.weight_of(example, [key, "features", "tokens"])
    else:
        parser.add_labels(sentence, {key: tags, "weight": row.get("weight")})
    layout = with_label_form(layout, tags)
    return [sentence], replace(layout, width=vectors.shape[1]) if len(vectors) else layout


def _tagged_row(examples: Examples, row: Record, layout: Layout) -> tuple[Sentence, Layout]:
    parser = RecordParser(examples, layout)
    key = str(parser.label_key(row))
    parser.layout = replace(layout, format="jsonl", label_names=examples.names_of(key) or layout.label_names)
    record = {str(name): plain(row.get(str(name))) for name in (*parser.keys, key, "types", *layout.inner_columns)}
    return parser.sentence({**row, **record}, labelled=True), parser.layout


def _tagged_pair(examples: Examples, example: object, layout: Layout) -> tuple[Sentence, Layout]:
    if layout.inner_columns:
        raise examples.error("a list as label_column needs rows, with a key for each depth")
    given_tokens, given_tags = examples.pair(example, "(tokens, tags), or a row with tokens and tags")
    tokens = examples.as_list(given_tokens, "tokens")
    record = {"tokens": tokens, "tags": examples.as_list(given_tags, "tags")}
    bare = in_format(layout, "columns")
    if tokens and all(isinstance(token, Mapping) for token in tokens):
        check_length(examples, len(tokens))
        sentence = Sentence(tokens, None, examples.number, len(tokens))
        RecordParser(examples, bare).add_labels(sentence, record)
        return sentence, replace(bare, format="crfsuite")
    rows = [token for token in tokens if isinstance(token, list)]
    if rows and len(rows) == len(tokens):
        if len(set(map(len, rows))) > 1 or not rows[0]:
            raise examples.error("its tokens must be tuples of one size: the word, then its feature columns")
        words, *columns = map(list, zip(*rows))
        record |= {"tokens": words} | {str(number): column for number, column in enumerate(columns, 2)}
        bare = replace(bare, feature_columns=list(range(2, 2 + len(columns))), numeric_columns=layout.numeric_columns)
    return RecordParser(examples, bare).sentence(record, labelled=True), bare


def _token_form(layout: Layout) -> str:
    forms = {"crfsuite": "dicts", "spans": "cut from a text", "table": "vectors", "gliner": "as GLiNER has them"}
    if layout.format in forms:
        return forms[layout.format]
    return f"tuples of {1 + len(layout.input_columns)} strings" if layout.input_columns else "strings"


def _named_column(examples: Examples, row: Record, key: str, length: int) -> list[str | None]:
    record = {key: examples.as_list(row.get(key), key)}
    layout = Layout(label_column=key, label_names=examples.names_of(key), unknown_label="")
    return RecordParser(examples, layout).tags(record, length)


def read_arc(examples: Examples, arc: object, word: int, length: int) -> Arc:
    """Its head or its relation may be None or ?, for unknown."""
    is_triple = isinstance(arc, tuple | list) and len(arc) == 3
    if not is_triple or not all(isinstance(name, str | None) for name in arc[1:]):  # type: ignore[index]
        raise examples.error(f"an arc must be (head, relation, part of speech), got {arc!r:.60}")
    fields = [UNKNOWN if field in (None, -100) else str(field) for field in arc]  # type: ignore[attr-defined]
    return examples.checking(lambda fields: arc_of(fields, word, length), fields)
