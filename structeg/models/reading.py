"""Reads a file, a folder, a named corpus or examples in memory, in the format and layout that a model needs."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from structeg.errors import InputError, option, printable
from structeg.io import sources
from structeg.io.examples import Examples, holds_rows_of_steps
from structeg.io.files import PathLike
from structeg.io.formats import EXAMPLES, FORMATS, format_by_name
from structeg.io.formats.base import Format
from structeg.io.formats.prose import ProseFormat
from structeg.io.layout import LAYOUT_OPTIONS, UNKNOWN, Layout, in_format, with_cutting
from structeg.io.lines import Lines, Notices, Origin
from structeg.io.sentences import Inputs, Purpose, Sentence, in_documents
from structeg.io.sources import locate
from structeg.io.state import Json
from structeg.io.unknown_tags import hide_spacys_unknown, refuse_negated_tags, with_unknown_label
from structeg.limits import collector_paused
from structeg.linear.attributes import check_attributes
from structeg.models.base import Model
from structeg.models.example_files import ExampleFormat, FileExamples
from structeg.models.registry import ModelKind, kind_named
from structeg.text.tags import IOB2, OUTSIDE, guess_tagging, scheme_named
from structeg.text.tokens import Cutting

Data = PathLike | Iterable[object]  # a path, a corpus by name, or examples
_LOG = logging.getLogger("structeg")
# `with_unknown_label` decides on the unknown label, once all labels are read.
_UNTRAINED = Layout(unknown_label="", cutting=Cutting(keeps_addresses=True))
_MOST_SOURCES = 1000
_OPENS_TREE = re.compile(r'\s*(\[\s*)?"?\(|[^#].*"tree"\s*:')  # as text, or in JSON
_LIKE_A_PATH = re.compile(r"\S+[./:]\w+")


class LabelledData(NamedTuple):
    sentences: list[Sentence]
    layout: Layout  # for a model that is trained on them to keep
    origin: Origin
    has_spans: bool  # whether the labels are IOB2 that the reader made


@dataclass
class DataOptions:
    """The data: files, folders, or corpora such as wnut17:train.

    Args:
        train: the labelled data to train on, or a list of several sources.
        val: dev data, scored after each pass and by `validate`.
        test: for `test`.
        predict: for `predict`.
        format: columns, conllu, conll2012, webanno, hipe, jsonl, spans, gliner, cluener, pubtator, brat, table, npz,
            crfsuite, svmhmm, libsvm, trees, examples, text or raw; by default the file shows it.
        encoding: of all the files.
        token_column: a number from 1, a name from the header, a key of JSON, or in CoNLL-U such as lemma or misc.name.
        label_column: the same; by default the last, upos or tags. A list names a column for each depth of nesting.
        feature_columns: further columns that the features read; or a signal's features, by default all its numbers.
        numeric_columns: further columns that hold numbers, and not categories.
        scheme: how the tags mark chunks: IOB2, IOB1, IO, IOE2, IOE1, BIOES, BILOU or BMES; bare for types without
            prefixes, of which a run is one chunk; or none for plain labels. By default the tags decide.
        sentence_column: in a file without blank lines, the column that names the sentences or sequences.
        offsets: how spans count: characters, or utf16 as doccano does; with _lf after either, a CRLF counts as one.
        separator: tab, space or one character; by default that of the first row.
        unknown_label: marks a token whose label is not known; by default ? among chunk tags. With '' none does.
        allow_nan: whether NaN and empty cells in a signal are missing values, and no error.
        label_names: the names of numbered tags in JSON Lines.
        cut: where texts are cut into sentences. With auto, never at a kind of place that a training span runs over.
            With never, each text stays whole. With sentences, at every stop and line break that ends one. With
            lines, also at every line break that looks wrapped, for a file with one text on each line.
        batch_size: examples in a step of one process; by default 2048 fused (512 over several), 64 general (up
            to 512 on a GPU), and 16 by gradient.
    """

    train: str | list[str] | None = None
    val: str | None = None
    test: str | None = None
    predict: str | None = None
    format: str | None = None
    encoding: str = "utf-8"
    token_column: int | str | None = None
    label_column: int | str | list[int | str] | None = None
    feature_columns: list[int | str] | None = None
    separator: str | None = None
    unknown_label: str | None = None
    label_names: list[str] | None = None
    batch_size: int | None = None
    numeric_columns: list[int | str] | None = None
    scheme: str | None = None
    sentence_column: int | str | None = None
    offsets: str | None = None
    allow_nan: bool | None = None
    cut: str | None = None

    def reader(self) -> "DataReader":
        return DataReader({name: getattr(self, name) for name in LAYOUT_OPTIONS}, self.encoding)


@dataclass
class DataReader:
    """Reads data under the user's `LAYOUT_OPTIONS`, which are `given`. A model's own layout supplies the rest."""

    given: Json = field(default_factory=dict)
    encoding: str = "utf-8"

    @collector_paused()
    def training(self, kind: ModelKind, data: Data, name: str = "train") -> LabelledData:
        """Read training data, and learn its layout. `name` stands for examples in memory, in messages."""
        parts: list[LabelledData] = []
        names = []
        for source in _sources_in(data):
            if isinstance(source, str | os.PathLike):
                parts += self._from_files(kind, None, os.fspath(source))
                origin = Origin(os.fspath(source))
            else:
                parts.append(self._from_memory(kind, None, Examples(name, source)))
                origin = parts[-1].origin
            names.append(origin.name)
        if len(names) > 1:
            origin = Origin(" and ".join(names))
            parts = _as_one(parts, origin.name)
        sentences = [sentence for part in parts for sentence in part.sentences]
        last = parts[-1]
        layout = last.layout
        if len(layers := {part.layout.controls for part in parts if part.layout.format == "webanno"}) > 1:
            listed = " and ".join(sorted(".".join(layer) for layer in layers))
            raise InputError(
                f"{origin.name}: its files have the layers {listed}; choose one with {option('data.label_column')}"
            )
        if last.has_spans:
            _check_spans(sentences, layout, origin.name)
        if "raw" in kind.formats:
            layout, sentences = _with_learned_cutting(layout, parts)
        refuse_negated_tags(sentences)
        if "unknown_label" not in self._options():
            layout = with_unknown_label(layout, sentences)
        for sentence in sentences:
            sentence.source = None  # Nothing is written back.
        return LabelledData(sentences, layout, origin, last.has_spans)

    def holds_brackets(self, data: Data) -> bool:
        """Tell whether a treebank has bracketed trees, and not dependencies, by its first source."""
        first = _sources_in(data)[0]
        if not isinstance(first, str | os.PathLike):
            example = next(iter(first), None)
            return isinstance(example, str) or (isinstance(example, Mapping) and "tree" in example)
        path, options = locate(os.fspath(first))
        (file, *_), name = sources.files_of(path, (options | self._options()).get("format"))
        if (name := name or format_by_name(file)) in ("trees", "conllu") or not os.path.isfile(file):
            return name == "trees"
        return any(map(_OPENS_TREE.match, Lines(file, self.encoding).head()))

    @collector_paused()
    def held_out(self, model: Model, data: Data, longest: int | None = None, name: str = "val") -> list[Sentence]:
        """Read labelled sentences to score the model on. Those over `longest` are left out."""
        if isinstance(data, str | os.PathLike):
            name = os.fspath(data)
        sentences = []
        spanned: list[Sentence] = []
        for found, _, origin, has_spans in self._held_out_parts(model, data, name):
            if has_spans:
                spanned += found
            refuse_negated_tags(found)
            if "unknown_label" not in self._options():
                hide_spacys_unknown(found, model.labels)
            for sentence in in_documents(found) if model.reads_documents else found:
                if has_spans:
                    sentence.labels = model.in_scheme(sentence.labels)
                if longest is None or sentence.length <= longest:
                    sentences.append(checked_for(model, origin, sentence))
        _check_held_out(model, sentences, spanned, name)
        return sentences

    def unlabelled(self, model: Model, source: str, keeps: bool = False) -> Iterator[Format]:
        """Give a reader for each file to label. One that `keeps` its labels takes ? for unknown, if it can."""
        if keeps and UNKNOWN not in model.labels and not model.layout.unknown_label:
            self.given = {"unknown_label": UNKNOWN} | self._given()
        purpose = Purpose.KEEP if keeps else Purpose.LABEL
        for lines, layout in self._files(kind_named(model.kind), model, source, purpose):
            is_examples = layout.format == EXAMPLES
            yield ExampleFormat(lines, layout, purpose, model) if is_examples else model.reader(lines, layout, purpose)

    def _given(self) -> Json:
        return {name: value for name, value in self.given.items() if value not in (None, (), [])}

    def _options(self) -> Json:
        options = self._given()
        if (columns := options.get("label_column")) is not None:
            options["label_column"], *inner = columns if isinstance(columns, list | tuple) else [columns]
            options["inner_columns"] = tuple(inner)
        return options

    def _held_out_parts(self, model: Model, data: Data, name: str) -> Iterator[LabelledData]:
        kind = kind_named(model.kind)
        if isinstance(data, str | os.PathLike):
            yield from self._from_files(kind, model, os.fspath(data))
        else:
            yield self._from_memory(kind, model, Examples(name, data))

    def _from_files(self, kind: ModelKind, model: Model | None, source: str) -> Iterator[LabelledData]:
        """Read the labelled sentences of each file. Without a `model`, they are for training."""
        purpose = Purpose.TRAIN if model is None else Purpose.SCORE
        empty = True
        for lines, layout in self._files(kind, model, source, purpose):
            if layout.format == EXAMPLES:
                empty = False
                yield self._from_memory(kind, model, FileExamples(lines))
            elif sentences := (reader := kind.model_class.open(lines, layout, purpose)).read_all():
                empty = False
                yield LabelledData(sentences, reader.learned_layout(sentences), lines, reader.makes_tags)
        if empty:
            raise InputError(f"{source}: there are no annotated sentences" + _hint(lines))

    def _from_memory(self, kind: ModelKind, model: Model | None, examples: Examples) -> LabelledData:
        """Read labelled examples in memory. Without a `model`, they are for training."""
        purpose = Purpose.TRAIN if model is None else Purpose.SCORE
        layout = _UNTRAINED if model is None else _layout_of(model)
        alike = ["columns", "table"] if holds_rows_of_steps(examples.given) else ["jsonl", "spans", "libsvm", "table"]
        if layout.format not in alike:  # The others' columns are not these examples' keys.
            layout = in_format(layout, None)
        if "label_names" in self._options():
            examples.schema = None  # The user's names come before a data set's own.
        sentences, layout = kind.read_examples(examples, _with_options(layout, self._options()), purpose)
        examples.notices.log()
        sentences = [sentence for sentence in sentences if sentence.length]
        if not sentences:
            raise InputError(f"{examples.name}: there are no examples" + _hint(examples))
        for sentence in sentences:
            sentence.origin = sentence.origin or examples
            if FORMATS[str(layout.format)].has_attributes:
                examples.number = sentence.line
                examples.checking(check_attributes, sentence.inputs)
        if model is not None:
            model.check_layout(layout)
        return LabelledData(sentences, layout, examples, layout.format in ("spans", "gliner"))

    def _files(
        self, kind: ModelKind, model: Model | None, source: str, purpose: Purpose
    ) -> Iterator[tuple[Lines, Layout]]:
        """Give the lines of each file that the source stands for, with the layout to read it in."""
        path, options = locate(source)
        options = options | self._options()
        files, given_name = sources.files_of(path, options.get("format"))
        notices = Notices()
        for file in files:
            lines = Lines(file, self.encoding, notices)
            layout = _UNTRAINED if model is None else _layout_of(model)
            if given_name is not None:
                name = given_name
            elif model is None or purpose is Purpose.SCORE:
                name = sources.labelled_format(lines, kind.formats, _for_guessing(layout, options))
            else:
                name = sources.unlabelled_format(
                    lines, kind.formats, _for_guessing(layout, options), model.labels, purpose
                )
            if name not in (*kind.formats, EXAMPLES):
                raise InputError(f"the task {kind.name} reads the formats {', '.join(kind.formats)}, not {name!r}")
            if name == EXAMPLES:
                layout = replace(layout, format=name)
            elif name != layout.format:
                layout = in_format(layout, name)
            layout = _with_options(layout, options)
            if model is not None and name != EXAMPLES:
                model.check_layout(layout)
            yield lines, layout
        notices.log()


def _sources_in(data: Data) -> Sequence[Data]:
    """Return the sources of training data. A list is one of sources if it holds a path, and else one of examples."""

    def is_path(item: object) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        return os.path.exists(item) or bool(_LIKE_A_PATH.fullmatch(item))

    def may_be_source(item: object) -> bool:
        return not isinstance(item, Mapping) and not (isinstance(item, str) and item.lstrip().startswith("("))

    is_short_list = isinstance(data, list | tuple) and len(data) <= _MOST_SOURCES
    if is_short_list and all(map(may_be_source, data)) and any(map(is_path, data)):  # type: ignore[arg-type]
        return list(data)  # type: ignore[arg-type]
    return [data]


def _as_one(parts: list[LabelledData], name: str) -> list[LabelledData]:
    """Check that several sources can train one model, and give them one scheme and the first one's layout."""
    first = parts[0]
    shapes = {_shape_of(part.sentences[0].inputs) for part in parts}
    if len(shapes) > 1:
        raise InputError(f"{name} do not have the same inputs for each token: {' and '.join(sorted(shapes))}")
    taggings = [guess_tagging([s.labels for s in part.sentences], part.layout.scheme) for part in parts]
    chunked = [tagging for tagging in taggings if tagging.scheme is not None]
    has_spans = any(part.has_spans for part in parts)
    if len({tagging.scheme for tagging in chunked}) > 1 or (chunked and has_spans):
        for part, tagging in zip(parts, taggings):
            for sentence in part.sentences:
                if tagging.scheme not in (None, "IOB2") and not sentence.is_incomplete:
                    sentence.labels = list(IOB2.of_spans(tagging.spans(sentence.whole_tags), sentence.length))
    return [*parts[:-1], parts[-1]._replace(layout=first.layout, has_spans=first.has_spans)]


def _shape_of(inputs: Inputs) -> str:
    """Say what each token of a sentence has, for a message."""
    if isinstance(inputs, np.ndarray):
        return f"{inputs.shape[1]} numbers"
    return "attributes" if isinstance(inputs[0], Mapping) else f"{len(inputs)} columns"


def _check_held_out(model: Model, sentences: Sequence[Sentence], spanned: Sequence[Sentence], name: str) -> None:
    """Refuse data without a known label, and warn of what will not count. The `spanned` came from a format of spans."""
    if sentences and all(s.labels and not (any(s.labels) or s.hints.rejected) for s in sentences):
        raise InputError(f"{name}: no token has a known label")
    outside = set(model.in_scheme([OUTSIDE]))
    if spanned and all(outside.issuperset(s.labels) and not s.untagged for s in spanned):
        _LOG.warning(
            "%s: no text has a span; if they are under another key, give %s", name, option("data.label_column")
        )
    if unknown := sum(map(model.count_unknown, sentences)):
        _LOG.warning(f"{name}: {unknown:,} tokens have no known label, and do not count")
    if model.metric == "accuracy" and model.kind == "tagger" and model.layout.scheme is None:
        warn_if_numbered(model.labels, name)
    if unseen := model.unseen_labels(sentences):
        listed = ", ".join(map(printable, unseen[:10]))
        _LOG.warning("%s has labels that training never saw, which count as misses: %s", name, listed)


def checked_for(model: Model, origin: Origin, sentence: Sentence) -> Sentence:
    if sentence.length > model.longest:
        message = f"the sentence has {sentence.length:,} words, and this model's limit is {model.longest:,}"
        raise origin.error(message, sentence.line)
    origin.checking(model.check_values, sentence.inputs, sentence.line)
    return sentence


def warn_if_numbered(labels: Sequence[str], name: str) -> None:
    """Warn if plain labels are all numbers, since those often stand for chunk tags."""
    if len(labels) > 1 and all(label.isdecimal() for label in labels):
        message = (
            "%s: the labels are numbers, which are scored by accuracy; if they mark entities, train with label_names"
        )
        _LOG.warning(message, name)


def _hint(origin: Origin) -> str:
    return f"; if spans are under another key, give {option('data.label_column')}" if origin.number else ""


def _layout_of(model: Model) -> Layout:
    """Return the model's layout, in which none of its own labels means unknown."""
    return replace(model.layout, unknown_label="") if model.layout.unknown_label in model.labels else model.layout


def _with_options(layout: Layout, options: Json) -> Layout:
    """Return the layout under the user's options. With other columns, the training file's width no longer holds."""
    if layout.format == "columns" and "label_column" in options:
        layout = replace(layout, width=None)
    if options.keys() & {"token_column", "feature_columns", "numeric_columns"}:
        layout = replace(layout, width=None)
    of_cutting = {name: value for name, value in options.items() if name == "keeps_addresses"}  # from a checkpoint
    layout = replace(layout, **{name: value for name, value in options.items() if name not in of_cutting})
    return with_cutting(layout, replace(layout.cutting, **of_cutting))


def _with_learned_cutting(layout: Layout, parts: Sequence[LabelledData]) -> tuple[Layout, list[Sentence]]:
    """Learn how to cut raw text, from the parts that are prose if the layout is, or else from the others.

    Return the new layout and all the sentences, which may be cut anew.
    """
    format = FORMATS[str(layout.format)]
    alike: list[Sentence] = []
    others: list[Sentence] = []
    for part in parts:
        is_alike = issubclass(FORMATS[str(part.layout.format)], ProseFormat) == issubclass(format, ProseFormat)
        (alike if is_alike else others).extend(part.sentences)
    layout, cut_again = format.with_habits(layout, alike)
    if layout.cut == "auto" and (kept := _kept_whole(layout.cutting)):
        _LOG.warning("training spans run over %s, so the model cuts no text there; see %s", kept, option("data.cut"))
    return layout, [s for part in parts for s in part.sentences] if cut_again is alike else [*others, *cut_again]


def _kept_whole(cutting: Cutting) -> str:
    """Name the kinds of boundary at which this cutting ends no sentence."""
    ends = {
        "full stops": cutting.ends_at_stops,
        "line breaks": cutting.ends_at_lines,
        "blank lines": cutting.ends_at_paragraphs,
    }
    return " and ".join(name for name, cuts in ends.items() if not cuts)


def _for_guessing(layout: Layout, options: Json) -> Layout:
    """Return the layout by which to guess a file's format. A key shows if JSON holds a text or tokens."""
    key = layout.token_column if isinstance(layout.token_column, str) and layout.format in ("jsonl", "spans") else None
    named = {
        name: options[name]
        for name in ("label_column", "feature_columns", "numeric_columns", "separator")
        if name in options
    }
    return replace(layout, token_column=options.get("token_column", key), **named)


def _check_spans(sentences: Sequence[Sentence], layout: Layout, name: str) -> None:
    if layout.scheme is not None and scheme_named(layout.scheme) != "IOB2":
        raise InputError(f"{name} holds spans, which train as IOB2; leave out {option('data.scheme')}")
    if all(tag in (OUTSIDE, None) for sentence in sentences for tag in sentence.labels):
        raise InputError(f"{name}: no text has a span; {option('data.label_column')} says where they are")
