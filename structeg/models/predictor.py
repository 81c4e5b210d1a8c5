"""A trained model as Python's users get it."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, repeat
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from structeg.errors import InputError, as_whole, printable
from structeg.io import crfsuite, migrations, pages, storage
from structeg.io.examples import Examples, plain, read_arc
from structeg.io.files import PathLike
from structeg.io.formats.annotations import Excerpt, Mark, Text, in_characters, located, sentences_of
from structeg.io.formats.base import set_spans
from structeg.io.formats.prose import raw_sentences
from structeg.io.formats.records import RecordParser
from structeg.io.layout import LAYOUT_OPTIONS, UNKNOWN, Layout, tidy_label
from structeg.io.lines import Checked
from structeg.io.sentences import Entity, Inputs, Purpose, Sentence, file_batches, in_documents, linked
from structeg.io.state import Json, ModelState
from structeg.limits import MOST_BEST
from structeg.models.base import Known, Model, per_token
from structeg.models.evaluation import Evaluation
from structeg.models.labelling import entities_in, warn_if_uncalibrated
from structeg.models.reading import Data, DataReader
from structeg.models.registry import restore
from structeg.models.tagger.tokens import TokenModel
from structeg.report import Report, outcome_of
from structeg.text.prose import BLOCK, cut_prose, in_blocks
from structeg.text.sentences import Passage
from structeg.text.tags import Span

if TYPE_CHECKING:
    from structeg.models.custom.network import Maker

Given = Iterable[object] | None
_SHOWN_LABELS = 12


class Predictor:
    """A trained model, as `structeg.fit` and `structeg.load` give it.

    A sentence is a list of tokens. A token is a string; or a tuple of strings, for a model with feature columns; or a
    dict from attribute to value, for a model that was trained on such. A classifier takes one such dict, or a list of
    numbers, in place of a sentence. A model of signals takes an array [T, D] for each sequence, or one DataFrame.
    """

    def __init__(self, model: Model, seconds: float = float("nan")) -> None:
        self._model = model
        self._seconds = seconds
        self._warned = False

    @property
    def labels(self) -> list[str]:
        """The labels that the model can predict."""
        return list(self._model.labels)

    @property
    def report(self) -> Report | None:
        """The certificate of its training. None for a model from counts, or one that was stopped in its first pass."""
        report = self._model.report
        return None if report is None else replace(report, seconds=self._seconds)

    def predict(self, sentences: Iterable[object], *, document: bool = False, known: Given = None) -> list[Any]:
        """Return a prediction for each sentence.

        A tagger gives a list of tags, a constituency parser a bracketed tree, a classifier a label, and a dependency
        parser a list of (head, relation), where words count from 1 and the root is 0. A model of nested entities gives
        a list of (first word, one past the last, type).

        Each sentence stands alone, unless `document` says that they are one running text.

        `known` has an entry for each sentence, which is held fixed while the rest is decoded. It is None; or a tag for
        each token, with "?" for unknown; or spans as (start, end, type). For a dependency parser it is a head, a
        (head, relation) or None for each word.
        """
        with self._model.making_objects():
            return list(map(self._model.for_python, self._model.predict(*self._inputs(sentences, document, known))))

    def marginals(self, sentences: Iterable[object], *, document: bool = False, known: Given = None) -> list[Any]:
        """Return the probabilities of each sentence's parts.

        A tagger gives a dict by tag for each token, and a classifier one by label. A dependency parser gives a dict by
        head for each word. A constituency parser or a model of nested entities gives one by (first word, one past the
        last, label), without the spans below 1e-6.
        """
        model = self._probabilistic()
        batches = model.batches(*self._inputs(sentences, document, known))
        return [found for batch in batches for found in model.marginals(*batch)]

    def nbest(
        self, sentences: Iterable[object], n: int, *, document: bool = False, known: Given = None
    ) -> list[list[tuple[Any, float]]]:
        """Return up to n pairs of a prediction and its probability for each sentence, the best first."""
        if as_whole("n", n) > MOST_BEST:
            raise InputError(f"n must be at most {MOST_BEST:,}, got {n}")
        model = self._probabilistic()
        return [
            [(model.for_python(prediction), probability) for prediction, probability in ranked]
            for batch, held in model.batches(*self._inputs(sentences, document, known))
            for ranked in model.nbest(batch, n, held)
        ]

    def entities(self, texts: Iterable[object], *, known: Given = None) -> list[list[Entity]]:
        """Find a tagger's entities in each text.

        A string may be a sentence or a book. It is cut into sentences and tokens as the training data was, and its
        entities' `start` and `end` count characters. A list of tokens is one sentence, and there they count tokens.

        `known` has for each text the spans to hold fixed, as (start, end, type). Confidences are then given those.
        """
        model = self._probabilistic()
        prepared = self._texts(texts)
        if known is None and all(map(isinstance, prepared, repeat(str))):
            with model.making_objects():
                return _entities_in_strings(model, cast(list[str], prepared))
        if known is None:
            in_strings = iter(_entities_in_strings(model, [text for text in prepared if isinstance(text, str)]))
            batches = model.batches([text for text in prepared if not isinstance(text, str)])
            in_tokens = chain.from_iterable(model.mapped(lambda batch: model.entities(*batch), batches))
            return [next(in_strings if isinstance(text, str) else in_tokens) for text in prepared]
        found: list[list[Entity]] = [[] for _ in prepared]
        for numbers, batch in self._batches(prepared, known):
            held = [sentence if sentence.labels else None for sentence in batch]
            predicted = model.entities([sentence.inputs for sentence in batch], held)
            for number, sentence, entities in zip(numbers, batch, predicted):
                text = prepared[number]
                found[number] += _in_text(entities, sentence, text) if isinstance(text, str) else entities
        return found

    def parse(self, texts: Iterable[str]) -> list[str]:
        """Parse each raw text into one string: CoNLL-U, or a bracketed tree on each line.

        It finds the sentences and words as its treebank would. A blank line always ends a sentence.
        """

        def checked(text: object) -> str:
            if not isinstance(text, str):
                raise InputError(f"parse takes each text as a string, and predict takes tokens; got {text!r:.60}")
            return text

        return self._model.parse(self._checked(texts, checked))

    def uncertainty(self, texts: Iterable[object]) -> list[float]:
        """Rate each sentence or text; higher is less sure. Annotating the highest teaches the most.

        It is −log of the probability of the best prediction, divided by the number of tokens.
        """
        model = self._probabilistic()
        prepared = self._texts(texts)
        totals = np.zeros((len(prepared), 2))
        for numbers, batch in self._batches(prepared, None):
            surprises = model.surprises([sentence.inputs for sentence in batch])
            for number, sentence, surprise in zip(numbers, batch, surprises):
                totals[number] += surprise, sentence.length
        return [per_token(surprise, tokens) for surprise, tokens in totals.tolist()]

    def evaluate(
        self,
        data: Data,
        *,
        strict: bool = False,
        max_length: int | None = None,
        errors: bool = False,
        confusion: bool = False,
        html: PathLike | None = None,
        encoding: str = "utf-8",
        **layout: object,
    ) -> Json:
        """Score the model on labelled data, which is as for `structeg.fit`. It gives what `evaluate --json` does."""
        if unknown := layout.keys() - set(LAYOUT_OPTIONS):
            raise InputError(f"evaluate has no option {', '.join(sorted(unknown))}")
        if not isinstance(html, str | os.PathLike | None):
            raise InputError(f"html must be the path of a file to write, got {html!r:.60}")
        longest = None if max_length is None else as_whole("max_length", max_length)
        sentences = DataReader(layout, encoding).held_out(self._model, data, longest, "data")
        evaluation = Evaluation(self._model, sentences, strict)
        if html is not None:
            evaluation.write_page(
                html, os.path.basename(data) if isinstance(data, str | os.PathLike) else "the examples"
            )
        return evaluation.result(errors, confusion)

    def save(self, path: PathLike) -> None:
        """Write a folder for `structeg.load` and the command line. A model that is there is replaced."""
        storage.write(path, self._model.state())

    def __repr__(self) -> str:
        return f"<structeg {'; '.join(f'{name}: {value}' for name, value in self._summary())}>"

    def _repr_html_(self) -> str:
        tables = [pages.table((), self._summary())]
        for title, weights in self._model.strongest(5).items():
            rows = [(weight.feature, weight.label, f"{weight.value:.3f}") for weight in weights]
            tables.append(pages.table((f"strongest {title}", "", "weight"), rows))
        return "".join(tables)

    def __getstate__(self) -> Json:
        return {"model": pickled(self._model), "seconds": self._seconds}

    def __setstate__(self, state: Json) -> None:
        self.__init__(unpickled(state["model"]), state["seconds"])  # type: ignore[misc]

    def _summary(self) -> list[tuple[str, str]]:
        model = self._model
        more = len(model.labels) - _SHOWN_LABELS
        rows = [
            ("model", model.kind if model.encoder is None else f"{model.kind} with an encoder"),
            (
                "labels",
                " ".join(map(printable, model.labels[:_SHOWN_LABELS])) + (f" and {more} more" if more > 0 else ""),
            ),
            ("weights", f"{model.count_weights():,}"),
        ]
        if (report := model.report) is not None:
            rows.append(("training", outcome_of(report)))
        return rows

    def _probabilistic(self) -> Model:
        if not self._warned:
            warn_if_uncalibrated(self._model)
            self._warned = True
        return self._model

    def _texts(self, texts: Iterable[object]) -> list[str | Inputs]:
        if type(texts) is list and all(map(isinstance, texts, repeat(str))):
            return texts
        return self._checked(texts, lambda text: text if isinstance(text, str) else self._model.checked(text))

    def _batches(self, texts: list[str | Inputs], known: Given) -> Iterator[tuple[list[int], list[Sentence]]]:
        """Cut the texts into batches of sentences. Each batch comes with the number of each sentence's text."""
        reader = None if known is None else KnownReader(self._model, known, len(texts))
        numbers: deque[int] = deque()

        def sentences() -> Iterator[Sentence]:
            for number, text in enumerate(texts):
                for sentence in self._sentences(text, reader):
                    numbers.append(number)
                    yield sentence

        for batch in file_batches(in_documents(sentences()) if self._model.reads_documents else sentences()):
            yield [numbers.popleft() for _ in batch], batch

    def _sentences(self, text: str | Inputs, reader: "KnownReader | None") -> Iterator[Sentence]:
        if not isinstance(text, str):
            length = self._model.count_tokens(text)
            labelled = None if reader is None else reader.of_tokens(text, length)
            sentence = labelled or Sentence(text, 0, length)
            sentence.stands_alone = True
            yield sentence
            return
        for sentence in reader.of_text(text) if reader else raw_sentences([text], self._model.layout.cutting):
            sentence.inputs = self._model.checked(sentence.words)
            yield sentence

    def _inputs(self, sentences: Iterable[object], document: bool, known: Given) -> tuple[list[Inputs], Known]:
        model = self._model
        inputs = self._checked(sentences, model.checked)
        inputs = linked(inputs) if document and model.reads_documents else inputs
        if known is None:
            return inputs, None
        reader = KnownReader(model, known, len(inputs))
        return inputs, [reader.of_tokens(one, model.count_tokens(one)) for one in inputs]

    def _checked(self, sentences: Iterable[object], check: Callable[[object], Checked]) -> list[Checked]:
        if isinstance(sentences, str | Mapping) or not isinstance(sentences, Iterable):
            raise InputError(f"the model takes a list of sentences, got {sentences!r:.60}")
        examples = Examples("the input", self._model.sentences_in(sentences))
        return [examples.checking(check, sentence) for sentence in examples]


def _entities_in_strings(model: Model, texts: Sequence[str]) -> list[list[Entity]]:
    """Find the entities of all the texts together, with a line break after each."""
    edges = [0, *accumulate(len(text) + 1 for text in texts)]
    lines = (piece for text in texts for piece in in_blocks(text + "\n"))
    blocks = map("".join, file_batches(lines, len, BLOCK))
    found: list[list[Entity]] = [[] for _ in texts]
    cut = cut_prose(blocks, model.layout.cutting, model.reads_documents, np.array(edges))
    owner = 0
    for prose, table in model.mapped(partial(entities_in, model), cut):
        starts, ends = prose.starts[table.begins].tolist(), prose.ends[table.ends - 1].tolist()
        for start, end, label, confidence in zip(starts, ends, table.labels, table.confidences.tolist()):
            while edges[owner + 1] <= prose.offset + start:
                owner += 1
            shift = prose.offset - edges[owner]
            found[owner].append(Entity(prose.text[start:end], label, start + shift, end + shift, confidence))
    return found


def _in_text(entities: Sequence[Entity], sentence: Sentence, text: str) -> Iterator[Entity]:
    """Give a sentence's entities with their places in the characters of its text."""
    assert isinstance(sentence.source, Passage | Excerpt)
    for entity in entities:
        start, end, label, confidence = in_characters(entity, sentence.source.tokens)
        yield Entity(text[start:end], label, start, end, confidence)


def load(
    folder: PathLike, *, scorer: "Maker | None" = None, backbone: "Maker | None" = None, precision: str = "auto"
) -> Predictor:
    """Open a saved model, or the one in a checkpoint. No code in it runs, and a sparse model imports no torch.

    A network of your own needs its `scorer`, and its `backbone` unless that was a `WordEncoder`. Each is a class, which
    gets the data's sizes and the arguments of its config by name; or a module, which gets the weights.

    A built-in model's encoder takes many words at once in bfloat16, if the processor is faster with that. The
    `precision` 32-true forbids this, and bf16-mixed asks for it in every call.
    """
    model = open_model(folder, scorer, backbone)
    model.set_precision(precision)
    return Predictor(model)


def pickled(model: Model) -> Json:
    """Return a model as plain data, so that a pickle names no internal class."""
    state = model.state(np.float64)
    if "network" in state.settings:
        raise InputError("a model with a network of your own cannot be pickled; use its save, and structeg.load")
    return {"version": migrations.MODEL_VERSION, "settings": json.dumps(state.settings), "arrays": state.arrays}


def unpickled(saved: Json) -> Model:
    state = ModelState(json.loads(saved["settings"]), saved["arrays"])
    return restore(migrations.current_model(state, saved["version"], "the pickle"), "the pickle")


class KnownReader:
    """Reads the argument `known` into labelled sentences, one entry for each input in order."""

    def __init__(self, model: Model, known: Iterable[object], count: int) -> None:
        if isinstance(known, str | Mapping) or not isinstance(known, Iterable) or len(known := list(known)) != count:
            raise InputError(f"known must be a list with an entry for each of the {count} inputs, got {known!r:.60}")
        self.model = model
        self.origin = Examples("known", known)
        self._entries = iter(self.origin)

    def of_tokens(self, inputs: Inputs, length: int) -> Sentence | None:
        """Read the next entry for a sentence of tokens: a tag or an arc for each, or spans."""
        if not (entry := self._next()):
            return None
        sentence = Sentence(inputs, self.origin.number, length, origin=self.origin)
        if not isinstance(self.model, TokenModel):
            self.model.check_can_keep()
            if len(entry) != length:
                raise self.origin.error(f"there are {length} words but {len(entry)} arcs")
            arcs = [arc if isinstance(arc, list) else [arc] for arc in entry]
            sentence.arcs = [read_arc(self.origin, [*arc, None, None][:3], n, length) for n, arc in enumerate(arcs, 1)]
        elif any(map(_is_span, entry)):
            self._set_spans(sentence, self._spans(entry))
        else:
            layout = Layout(unknown_label="" if UNKNOWN in self.model.labels else UNKNOWN)
            RecordParser(self.origin, layout, Purpose.KEEP).add_labels(sentence, {"tags": entry})
        return sentence

    def of_text(self, text: str) -> Iterator[Sentence]:
        """Read the next entry's spans of characters, and give the text's sentences, cut around those."""
        layout = replace(self.model.layout, offsets="characters")
        whole = Text(text, is_open=True)
        marks = located(whole, [Mark(*span) for span in self._spans(self._next())], layout, self.origin)
        for sentence in sentences_of(whole, marks, layout, self.origin, Purpose.KEEP):
            sentence.origin = self.origin
            sentence.labels = self.model.in_scheme(sentence.labels)
            yield sentence

    def _next(self) -> list[object]:
        entry = next(self._entries)
        if isinstance(entry, Iterable) and not isinstance(entry, str | Mapping):
            entry = [(item.start, item.end, item.label) if hasattr(item, "confidence") else item for item in entry]
        return [] if entry is None else self.origin.as_list(plain(entry), "known labels")

    def _spans(self, entry: list[object]) -> list[Span]:
        if wrong := [item for item in entry if not _is_span(item)]:
            raise self.origin.error(f'a span must be (start, end, type), such as (0, 3, "PER"), got {wrong[0]!r:.60}')
        return [(start, end, tidy_label(kind)) for start, end, kind in entry]  # type: ignore[misc, has-type]

    def _set_spans(self, sentence: Sentence, spans: list[Span]) -> None:
        if wrong := [span for span in spans if not 0 <= span[0] < span[1] <= sentence.length]:
            raise self.origin.error(f"the span {wrong[0]} does not lie within the {sentence.length} tokens")
        set_spans(sentence, spans, is_open=True)
        sentence.labels = self.model.in_scheme(sentence.labels)


def _is_span(item: object) -> bool:
    is_triple = isinstance(item, list) and len(item) == 3
    return is_triple and isinstance(item[0], Integral) and isinstance(item[1], Integral) and isinstance(item[2], str)  # type: ignore[index]


def open_model(path: PathLike, scorer: "Maker | None" = None, backbone: "Maker | None" = None) -> Model:
    """Open a model's folder, a checkpoint, or a model file of CRFsuite's. Only a user's network needs its classes."""
    makers = {"scorer": scorer, "backbone": backbone}
    if not os.path.isfile(path):
        state = storage.read(path)
        if "network" not in state.settings:
            return restore(state, path)
        from structeg.models.custom.opening import from_folder

        return from_folder(state, path, makers)
    if os.path.basename(path) == storage.HEADER:
        raise InputError(f"{path} is only a part of a model; give its folder")
    if crfsuite.is_model(path):
        from structeg.models.tagger.crfsuite import state_of

        return restore(state_of(crfsuite.read(path)), path)
    from structeg.models import checkpoints

    checkpoint = checkpoints.read(path, of_any_module=True)
    if "eg_module" not in checkpoint:
        return restore(checkpoints.model_state(checkpoint, path), path)
    from structeg.models.custom.opening import from_checkpoint

    return from_checkpoint(checkpoint, path, makers)
