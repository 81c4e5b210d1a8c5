"""JSON files whose items are examples as `fit` takes them in memory, and not the rows of a format of their own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from structeg.errors import InputError
from structeg.io.examples import Examples
from structeg.io.formats import FORMATS
from structeg.io.formats.base import Format, Labels, Layout, Sentence
from structeg.io.formats.json_items import BLANK, JsonItems
from structeg.io.formats.treebank import read_trees
from structeg.io.lines import Lines
from structeg.models.base import Model
from structeg.text.tags import Span

_INPUT_KEYS = ("tokens", "features", "tree")


class FileExamples(Examples):
    """Messages name the file's lines."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines.name, ())
        self.lines = lines
        self.prefix = lines.prefix

    def __iter__(self) -> Iterator[Any]:
        for item in JsonItems(self.lines):
            self.number, self.item = self.lines.number, self.lines.item
            if item is not BLANK:
                yield item
        self.item = 0

    def place(self, number: int) -> str:
        return self.lines.place(number)


class ExampleFormat(Format):
    """For `label`. An item is an input, a row that holds one, or a pair that begins with one."""

    def __init__(self, lines: Lines, layout: Layout, model: Model) -> None:
        super().__init__(lines, layout)
        self.model = model
        self.items = JsonItems(lines)
        self.has_vectors = model.kind == "signal"
        self.has_attributes = FORMATS[model.layout.format or "text"].has_attributes

    def read(self, labelled: bool) -> Iterator[Sentence]:
        if labelled:
            raise InputError(f"{self.lines.name}: --keep needs rows with tokens and tags, or texts with spans")
        for item in self.items:
            if item is not BLANK:
                inputs = self.lines.checking(self._inputs, item)
                yield Sentence(inputs, None, self.lines.number, self.model.count_tokens(inputs), item)

    def write(self, sentence: Sentence, labels: Labels, notes: Sequence[str] | None = None) -> str:
        item = sentence.source
        is_row = isinstance(item, Mapping) and any(key in item for key in _INPUT_KEYS)
        return self.items.written(
            (item if is_row else {"example": item}) | {"predicted": self.model.for_python(labels)}
        )

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        return self.write(sentence, spans)

    def ending(self) -> str:
        return self.items.ending()

    def _inputs(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            item = next((item[key] for key in (self.layout.token_column, *_INPUT_KEYS) if key in item), item)
        elif isinstance(item, list) and len(item) == 2 and _depth(item[0]) >= self._input_depth:
            item = item[0]
        if isinstance(item, str) and item.lstrip().startswith("("):
            item = [word for _, tree in read_trees(item.splitlines(), self.lines) for word in tree.cleaned().words]
        return self.model.checked(item)

    @property
    def _input_depth(self) -> int:
        """How deep lists and dicts nest in one input."""
        layout = self.model.layout
        return 2 if self.has_vectors or layout.format == "crfsuite" or layout.input_columns else 1


def _depth(value: object) -> int:
    if isinstance(value, list):
        return 1 + (_depth(value[0]) if value else 0)
    return int(isinstance(value, Mapping))
