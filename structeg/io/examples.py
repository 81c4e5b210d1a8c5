"""Labelled examples in memory, read into the sentences that a file would give."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from structeg.arrays import Frame
from structeg.errors import InputError
from structeg.io.cells import NUMBERS, is_signal, signal_labels
from structeg.io.formats import FORMATS, json_format_of
from structeg.io.formats.column_checks import ColumnFormat
from structeg.io.formats.records import (
    GlinerFormat,
    JsonFormat,
    Record,
    RecordParser,
    learned_from_records,
    row_weight,
    vectors_of,
    with_label_form,
)
from structeg.io.formats.treebank import arc_of, read_trees
from structeg.io.layout import TOKEN_HEADS, UNKNOWN, Layout, in_format
from structeg.io.lines import FrameLines, Origin
from structeg.io.sentences import Arc, Purpose, Sentence, steps_in
from structeg.io.table import Table, as_vectors
from structeg.text.splitting import SurfaceToken, Written

_ARC_KEYS = ("head", "deprel", "upos")


class Examples(Origin):
    """A collection of examples, to be read once. Like lines, they count from 1."""

    def __init__(self, name: str, examples: object) -> None:
        super().__init__(name)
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
        """Return the names that the data set gives to the numbers in a column, if it gives any."""
        column = self.schema.get(key) if isinstance(self.schema, Mapping) else None
        return getattr(getattr(column, "feature", column), "names", None) or ()

    def pair(self, example: object, form: str) -> list[object]:
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise self.error(f"an example must be {form}, got {example!r:.60}")
        return list(example)

    def as_list(self, values: object, name: str) -> list[object]:
        if not isinstance(listed := plain(values), list):
            raise self.error(f"the {name} must be a list, got {values!r:.60}")
        return listed


# Each reader gives the sentences, and the layout for a model that is trained on them.
ExampleReader = Callable[[Examples, Layout, Purpose], tuple[list[Sentence], Layout]]


def read_tagged(examples: Examples, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Read (tokens, tags) pairs, or rows as in JSON Lines. A token is a string, a tuple of strings or a dict.

    Or (text, spans), or rows as the formats of spans have them. Or signals: (vectors, tags). Or a DataFrame with a
    row for each token or step.
    """
    if holds_rows_of_steps(examples.given):
        return read_frame(examples.given, examples, layout, purpose)
    sentences: list[Sentence] = []
    learned = None
    for example in examples:
        is_signal_so_far = learned is not None and learned.format == "table"
        if _holds_signal(example, layout, is_among_words=learned is not None and not is_signal_so_far):
            found, form = _read_signal(examples, example, learned if learned and is_signal_so_far else layout, purpose)
        else:
            found, form = _read_words(examples, example, layout, purpose)
        if not any(sentence.length for sentence in found):
            continue
        learned = learned or form
        if _token_form(form) != _token_form(learned):
            raise examples.error(f"its tokens are {_token_form(form)}, and those before it {_token_form(learned)}")
        sentences += found
    layout = learned or layout
    return sentences, learned_from_records(layout, sentences, examples) if purpose is Purpose.TRAIN else layout


def read_bracketed(examples: Examples, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Read bracketed trees from strings, or from rows that hold one under `tree`."""
    sentences = []
    for example in examples:
        key = layout.label_column or "tree"
        text = example.get(key) if isinstance(example, Mapping) else example
        if not isinstance(text, str):
            raise examples.error(f"an example must be a bracketed tree, or a row with one as tree, got {example!r:.60}")
        weight = _weight_of(examples, example, [key], purpose)
        for number, written in read_trees(text.splitlines(), examples):
            tree = written.cleaned()
            sentences.append(Sentence([tree.words], number, len(tree.words), tree=tree, weight=weight))
    return sentences, Layout("trees")


def read_arcs(examples: Examples, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Read (words, arcs) pairs with a (head, relation, part of speech) for each word, or rows with CoNLL-U's keys."""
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
        sentence = RecordParser(examples, Layout(), Purpose.LABEL).sentence({"tokens": words})
        sentence.weight = _weight_of(examples, example, [layout.token_column or "tokens", "text", *_ARC_KEYS], purpose)
        if isinstance(example, Mapping) and isinstance(text := example.get("text"), str):
            sentence.written = Written(text, [SurfaceToken(word, (word,)) for word in sentence.words], False)
        sentence.arcs = [read_arc(examples, arc, word, len(words)) for word, arc in enumerate(arcs, 1)]
        sentences.append(sentence)
    return sentences, Layout("conllu")


def read_classified(examples: Examples, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Read (attributes, label) pairs, or rows with `features` and `label`. Attributes are a dict or numbers."""
    sentences = []
    width = layout.width
    for example in examples:
        key = layout.label_column or "label"
        features = layout.token_column or "features"
        weight = _weight_of(examples, example, [features, key], purpose)
        if isinstance(example, Mapping):
            example = example.get(features), example.get(key)
        attributes, label = examples.pair(example, "(attributes, label), or a row with features and label")
        named = replace(layout, label_column=None, label_names=layout.label_names or examples.names_of(key))
        labels = RecordParser(examples, named).tags({"tags": plain([label])}, 1)
        token = examples.checking(functools.partial(attributes_of, width=width), attributes)
        if not isinstance(attributes, Mapping):
            width = len(examples.as_list(attributes, "features"))
        sentences.append(Sentence([token], examples.number, 1, labels=labels, weight=weight))
    return sentences, Layout("libsvm", width=width)


def attributes_of(example: object, width: int | None) -> Mapping[object, object]:
    """Turn a classifier's input into a dict. A list holds `width` numbers, which are named from 1, as in LIBSVM."""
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


def plain(value: object) -> object:
    """Replace tuples, arrays and tensors by Python's lists and numbers, at any depth."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [item if type(item) in (str, int) else plain(item) for item in value]
    return value


def _weight_of(examples: Examples, example: object, read: Sequence[object], purpose: Purpose) -> float:
    return row_weight(example, read, examples, purpose) if isinstance(example, Mapping) else 1.0


def _read_words(examples: Examples, example: object, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Read an example as the same row in a JSON file would be. Return the layout for a model of such examples too."""
    if isinstance(example, Mapping):
        example = {key: plain(value) if hasattr(value, "tolist") else value for key, value in example.items()}
    elif isinstance(example, tuple | list) and example and isinstance(example[0], str):
        example = plain(example)
    name = json_format_of(example, layout)
    if name in ("spans", "cluener"):
        if layout.inner_columns:
            raise examples.error("spans have one label_column, and no list of them")
        as_python = replace(layout, offsets=layout.offsets or "characters")
        return list(FORMATS[name].read_row(example, examples, as_python, purpose)), replace(layout, format="spans")
    if name == "gliner":
        layout = replace(layout, format=name)
    elif isinstance(example, Mapping):
        key = str(RecordParser(examples, layout).label_key(example))
        layout = replace(layout, format="jsonl", label_names=examples.names_of(key) or layout.label_names)
        example = {key: plain(value) if isinstance(value, tuple | list) else value for key, value in example.items()}
    else:
        example, layout = _pair_as_row(examples, example, layout)
    reader = GlinerFormat if name == "gliner" else JsonFormat
    return list(reader.read_row(example, examples, layout, purpose)), layout


def _pair_as_row(examples: Examples, example: object, layout: Layout) -> tuple[Record, Layout]:
    """Turn (tokens, tags) into a row, and return the layout that reads it."""
    if layout.inner_columns:
        raise examples.error("a list as label_column needs rows, with a key for each depth")
    given_tokens, given_tags = examples.pair(example, "(tokens, tags), or a row with tokens and tags")
    tokens = examples.as_list(given_tokens, "tokens")
    row = {"tokens": tokens, "tags": examples.as_list(given_tags, "tags")}
    if tokens and all(isinstance(token, Mapping) for token in tokens):
        return row, in_format(layout, "crfsuite")
    bare = in_format(layout, "columns")
    tuples = [token for token in tokens if isinstance(token, list)]
    if not tuples or len(tuples) < len(tokens):
        return row, bare
    if len(set(map(len, tuples))) > 1 or not tuples[0]:
        raise examples.error("its tokens must be tuples of one size: the word, then its feature columns")
    words, *columns = map(list, zip(*tuples))
    row |= {"tokens": words} | {str(number): column for number, column in enumerate(columns, 2)}
    return row, replace(bare, feature_columns=list(range(2, 2 + len(columns))), numeric_columns=layout.numeric_columns)


def _steps_of(example: object, layout: Layout) -> object:
    """Return what an example holds where it would hold a signal."""
    if isinstance(example, Mapping):
        return vectors_of(example, layout)
    return example[0] if isinstance(example, tuple | list) and example else None


def _holds_signal(example: object, layout: Layout, is_among_words: bool) -> bool:
    """Tell whether an example is a signal. Among sentences of words, a flat list of numbers is one more sentence."""
    steps = _steps_of(example, layout)
    return is_signal(steps) and not (is_among_words and isinstance(steps, list) and np.ndim(steps[0]) == 0)


def _read_signal(
    examples: Examples, example: object, layout: Layout, purpose: Purpose
) -> tuple[list[Sentence], Layout]:
    """Read one sequence, and return the layout for a model of such. The first DataFrame's columns are the features."""
    given: Any = _steps_of(example, layout)
    layout = replace(layout, format="table")
    if hasattr(given, "iterrows") and not layout.input_columns:
        layout = replace(layout, feature_columns=list(map(str, given.columns)))
    vectors = examples.checking(lambda steps: as_vectors(steps, layout), given)
    sentence = Sentence(vectors, examples.number, len(vectors))
    parser = RecordParser(examples, replace(layout, label_column=None), purpose)
    row = example if isinstance(example, Mapping) else {"tags": examples.pair(example, "(vectors, tags)")[1]}
    key = str(parser.label_key(row))
    tags = examples.as_list(row.get(key), "tags")
    if len(tags) != len(vectors):
        raise examples.error(f"there are {len(vectors)} steps but {len(tags)} tags")
    if set(map(type, tags)) <= {str, int, float, type(None)}:
        sentence.labels = signal_labels(np.array(tags, object), layout)
        sentence.weight = _weight_of(examples, example, [key, "features", "tokens"], purpose)
    else:
        parser.add_labels(sentence, {key: tags, "weight": row.get("weight")})
    layout = with_label_form(layout, tags)
    return [sentence], replace(layout, width=vectors.shape[1]) if len(vectors) else layout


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
    """Check and read one word's (head, relation, part of speech). A head or a relation of None or ? is unknown."""
    is_triple = isinstance(arc, tuple | list) and len(arc) == 3
    if not is_triple or not all(isinstance(name, str | None) for name in arc[1:]):  # type: ignore[index]
        raise examples.error(f"an arc must be (head, relation, part of speech), got {arc!r:.60}")
    fields = [UNKNOWN if field in (None, -100) else str(field) for field in arc]  # type: ignore[attr-defined]
    return examples.checking(lambda fields: arc_of(fields, word, length), fields)


def holds_rows_of_steps(given: Any) -> bool:
    """Tell whether this is a DataFrame of single values, and not one with an example's lists in each row."""
    if not hasattr(given, "iterrows") or not len(given):
        return False
    firsts = (column.dropna().iloc[:1].tolist() for _, column in given.items() if column.dtype == object)
    return not any(isinstance(cell, list | tuple | dict | np.ndarray) for cells in firsts for cell in cells)


def token_column_of(frame: Frame, layout: Layout) -> int | str | None:
    """Return the column that holds tokens, or None for a signal."""
    if layout.format == "table":
        return None
    kinds = {str(name): getattr(column.dtype, "kind", "O") for name, column in frame.items()}
    if layout.token_column in kinds:
        return layout.token_column
    has_readings = any(kinds.get(str(name)) == "f" for name in layout.feature_columns)
    if has_readings and layout.token_column is None and not layout.numeric_columns:
        return None
    usual = (name for name, kind in kinds.items() if name.lower() in TOKEN_HEADS and kind not in NUMBERS)
    return next(usual, layout.token_column)


def read_frame(frame: Frame, origin: Origin, layout: Layout, purpose: Purpose) -> tuple[list[Sentence], Layout]:
    """Return the frame's sentences or sequences, and the layout for a model that is trained on them."""
    labelled = purpose is not Purpose.LABEL
    if (token_column := token_column_of(frame, layout)) is None:
        table = Table.of_frame(frame, origin)
        layout = table.resolved(layout, labelled)
        sentences = [replace(found, line=n) for n, (_, found) in enumerate(table.sequences(layout, labelled), 1)]
        return sentences, replace(layout, format="table", width=steps_in(sentences[0].inputs).shape[1])
    as_csv = replace(layout, format="columns", token_column=token_column, separator=",")
    reader = ColumnFormat(FrameLines(frame, origin), as_csv, purpose)
    if not labelled:
        return [sentence for sentence in reader.read() if sentence.length], layout
    sentences = reader.read_all()
    return sentences, replace(reader.learned_layout(sentences), separator=layout.separator)


def tokens_of(sentence: object) -> list[object]:
    if type(sentence) is list:  # It spares the slow test for an abstract class.
        return sentence.copy()
    if isinstance(sentence, str | dict) or not isinstance(sentence, Iterable):
        raise InputError(f"a sentence must be a list of tokens, got {sentence!r:.60}")
    return list(sentence)


def words_of(sentence: object) -> list[str]:
    words = tokens_of(sentence)
    try:
        "".join(words)  # type: ignore[arg-type]  # No other test of all their types is as fast.
    except TypeError:
        wrong = next(word for word in words if not isinstance(word, str))
        raise InputError(f"this model takes each token as a string, got {wrong!r:.60}") from None
    return words  # type: ignore[return-value]
