"""Reads a file, a folder, a named corpus or examples in memory, in the format and layout that a model needs."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.corpora import locate
from structeg.io.documents import in_documents
from structeg.io.examples import Examples
from structeg.io.files import PathLike
from structeg.io.formats import FORMATS, format_by_name
from structeg.io.formats.base import Format, Layout, Sentence
from structeg.io.lines import Lines, Origin
from structeg.io.state import Json
from structeg.linear.attributes import check_attributes
from structeg.models.base import Model
from structeg.models.registry import ModelKind, kind_named

Data = PathLike | Iterable[object]  # a path, a corpus by name, or examples
_LOG = logging.getLogger("structeg")


class LabelledData(NamedTuple):
    sentences: list[Sentence]
    layout: Layout  # for a model that is trained on them to keep
    origin: Origin


@dataclass
class DataReader:
    """`given` are the user's `LAYOUT_OPTIONS`. A trained model's own layout supplies the rest."""

    given: Json = field(default_factory=dict)
    encoding: str = "utf-8"
    prefix: str = "--data."  # of the options, for messages

    def training(self, kind: ModelKind, data: Data, name: str = "train") -> LabelledData:
        """`name` stands for examples in memory, in messages."""
        if not isinstance(data, str | os.PathLike):
            return self._from_memory(kind, Layout(), Examples(name, data))
        sentences: list[Sentence] = []
        for reader in self._formats(kind, None, os.fspath(data), labelled=True):
            found = reader.read_all()
            layout = reader.learned_layout(found)
            sentences += found
        for sentence in sentences:
            sentence.source = None  # Nothing is written back.
        return LabelledData(sentences, layout, Origin(os.fspath(data)))

    def held_out(self, model: Model, data: Data, longest: int | None = None, name: str = "val") -> list[Sentence]:
        """Labelled sentences to score the model on. Those over `longest` are left out."""
        if isinstance(data, str | os.PathLike):
            name = os.fspath(data)
        sentences = [
            checked_for(model, origin, sentence)
            for found, _, origin in self._held_out_parts(model, data, name)
            for sentence in (in_documents(found) if model.reads_documents else found)
            if longest is None or sentence.length <= longest
        ]
        if sentences and all(isinstance(s.labels, list) and not any(s.labels) for s in sentences):
            raise InputError(f"{name}: no token has a known label")
        if unseen := model.unseen_labels(sentences):
            _LOG.warning(
                "%s has labels that training never saw, which count as misses: %s", name, ", ".join(unseen[:10])
            )
        return sentences

    def unlabelled(self, model: Model, source: str) -> Iterator[Format]:
        """A reader for each file to label."""
        return self._formats(kind_named(model.kind), model, source, labelled=False)

    def _options(self) -> Json:
        return {name: value for name, value in self.given.items() if value not in (None, (), [])}

    def _held_out_parts(self, model: Model, data: Data, name: str) -> Iterator[LabelledData]:
        kind = kind_named(model.kind)
        if not isinstance(data, str | os.PathLike):
            layout = model.layout if model.layout.format in ("jsonl", "libsvm") else _in_format(model.layout, None)
            found = self._from_memory(kind, layout, Examples(name, data))
            model.check_layout(found.layout)
            yield found
            return
        for reader in self._formats(kind, model, os.fspath(data), labelled=True):
            sentences = reader.read_all()
            yield LabelledData(sentences, reader.learned_layout(sentences), reader.lines)

    def _from_memory(self, kind: ModelKind, layout: Layout, examples: Examples) -> LabelledData:
        if "label_names" in self._options():
            examples.schema = None  # The user's names come before a data set's own.
        sentences, layout = kind.read_examples(examples, replace(layout, **self._options()))
        sentences = [sentence for sentence in sentences if sentence.length]
        if not sentences:
            raise InputError(f"{examples.name}: there are no examples")
        for sentence in sentences:
            sentence.origin = examples
            if FORMATS[str(layout.format)].has_attributes:
                examples.number = sentence.line
                examples.checking(check_attributes, sentence.inputs)
        return LabelledData(sentences, layout, examples)

    def _formats(self, kind: ModelKind, model: Model | None, source: str, labelled: bool) -> Iterator[Format]:
        path, options = locate(source)
        options = options | self._options()
        model_class: type[Model] = kind.resolve("model", kind.model_class)
        for file in _files(path):
            lines = Lines(file, self.encoding, self.prefix)
            name = options.get("format") or _format_name(kind, model, lines, labelled)
            if name not in kind.formats:
                raise InputError(f"the task {kind.name} reads the formats {', '.join(kind.formats)}, not {name!r}")
            layout = Layout() if model is None else model.layout
            if name != layout.format:
                layout = _in_format(layout, name)
            elif options.keys() & {"token_column", "feature_columns", "numeric_columns"}:
                layout = replace(layout, width=None)
            layout = replace(layout, **options)
            if model is not None:
                model.check_layout(layout)
            yield model_class.open(lines, layout)


def checked_for(model: Model, origin: Origin, sentence: Sentence) -> Sentence:
    if sentence.length > model.longest:
        message = f"the sentence has {sentence.length:,} words, and this model's limit is {model.longest:,}"
        raise origin.error(message, sentence.line)
    try:
        model.check_values(sentence.inputs)
    except InputError as error:
        raise origin.error(str(error), sentence.line) from None
    return sentence


def _in_format(layout: Layout, name: str | None) -> Layout:
    """What of a layout holds in another format."""
    return Layout(name, unknown_label=layout.unknown_label, label_names=layout.label_names, scheme=layout.scheme)


def _files(path: str) -> list[str]:
    """Of a folder: the files with a known suffix, or else all that are not hidden."""
    if not os.path.isdir(path):
        return [path]
    shown = (file for file in Path(path).rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    found = sorted(str(file) for file in shown if file.is_file())
    if not found:
        raise InputError(f"{path}: the folder has no files")
    known = [file for file in found if format_by_name(file)] or found
    if skipped := sorted(set(found) - set(known)):
        _LOG.info("%s: skipping the files whose suffix is of no format, such as %s", path, skipped[0])
    return known


def _format_name(kind: ModelKind, model: Model | None, lines: Lines, labelled: bool) -> str:
    """By the file's suffix; else the training file's, unless the text to label is plainly not in that."""
    named = format_by_name(lines.name)
    if named is not None and named in kind.formats:
        return named
    usual = (model and model.layout.format) or kind.formats[0]
    if model is None or labelled or FORMATS[usual].has_attributes:
        return usual
    if named is not None:
        raise InputError(
            f"{lines.name}: the suffix says {named}, but this model reads {', '.join(kind.formats)}; "
            f"name one with {lines.prefix}format"
        )
    head = lines.head()
    candidates = [name for name in ("jsonl", usual, kind.formats[0], "text") if name in kind.formats]
    name = next(name for name in candidates if FORMATS[name].resembles(head, model.layout, model.labels))
    if name == "text" and "columns" in kind.formats:  # The two are easily taken for each other.
        _LOG.info("%s: reading a sentence on each line; %sformat names another format", lines.name, lines.prefix)
    return name
