"""JSON files whose items are examples as `fit` takes them in memory."""

from collections.abc import Iterator, Mapping

from structeg.errors import InputError
from structeg.io.examples import Examples
from structeg.io.formats import FORMATS
from structeg.io.formats.base import Format
from structeg.io.formats.json_items import BLANK, JsonItems
from structeg.io.formats.treebank import read_trees
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Inputs, Prediction, Purpose, Sentence
from structeg.models.base import Model

_INPUT_KEYS = ("tokens", "features", "tree")


class FileExamples(Examples):
    """A JSON file whose items are examples as `fit` takes them in memory. Messages name its lines."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines.name, ())
        self.lines = lines

    def __iter__(self) -> Iterator[object]:
        for item in JsonItems(self.lines):
            self.number, self.item = self.lines.number, self.lines.item
            if item is not BLANK:
                yield item
        self.item = 0

    def place(self, number: int) -> str:
        return self.lines.place(number)


class ExampleFormat(Format):
    """Such a file for `label`. An item is an input, a row that holds one, or a pair that begins with one."""

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose, model: Model) -> None:
        super().__init__(lines, layout, purpose)
        self.model = model
        self.items = JsonItems(lines)
        self.has_vectors = model.kind == "signal"
        self.has_attributes = FORMATS[model.layout.format or "text"].has_attributes

    def read(self) -> Iterator[Sentence]:
        if self.labelled:
            raise InputError(f"{self.lines.name}: --keep needs rows with tokens and tags, or texts with spans")
        for item in self.items:
            if item is not BLANK:
                inputs = self.lines.checking(self._inputs, item)
                yield Sentence(inputs, self.lines.number, self.model.count_tokens(inputs), item)

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        item = sentence.source
        row = item if isinstance(item, dict) and any(key in item for key in _INPUT_KEYS) else {"example": item}
        return self.items.written(row | {"predicted": self.model.for_python(prediction.labels)})

    def ending(self) -> str:
        return self.items.ending()

    def _inputs(self, item: object) -> Inputs:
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
