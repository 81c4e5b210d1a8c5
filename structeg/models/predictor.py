"""A trained model as Python's users get it."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from structeg.errors import InputError, as_whole, printable
from structeg.io import crfsuite, migrations, pages, storage
from structeg.io.examples import Examples
from structeg.io.files import PathLike
from structeg.io.formats.prose import raw_sentences
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.io.lines import Checked
from structeg.io.sentences import Entity, Inputs, Sentence, linked
from structeg.io.state import Json, ModelState
from structeg.limits import MOST_BEST
from structeg.models.base import Known, Model
from structeg.models.evaluation import Evaluation, as_share, wanted_measure
from structeg.models.explanation import Explanation
from structeg.models.known import KnownReader
from structeg.models.labelling import warn_if_uncalibrated
from structeg.models.reading import Data, DataReader
from structeg.models.registry import restore
from structeg.models.ruling import Ruled, put_under, text_of, verdicts_by_text
from structeg.models.suspects import Suspect, suspects
from structeg.models.tagger.tokens import TokenModel
from structeg.models.texts import INPUT, Texts, place_of
from structeg.report import Report, outcome_of
from structeg.text.rules import GivenRules, Rules, Verdict, read_rules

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
        self._latest_rules: tuple[Json, Rules] = {}, Rules()

    @property
    def labels(self) -> list[str]:
        """The labels that the model can predict."""
        return list(self._model.labels)

    @property
    def report(self) -> Report | None:
        """The certificate of its training. None for a model from counts, or one that was stopped in its first pass."""
        report = self._model.report
        return None if report is None else replace(report, seconds=self._seconds)

    def predict(
        self,
        sentences: Iterable[object],
        *,
        document: bool = False,
        known: Given = None,
        rules: GivenRules | None = None,
    ) -> list[Any]:
        """Return a prediction for each sentence.

        A tagger gives a list of tags, a constituency parser a bracketed tree, a classifier a label, and a dependency
        parser a list of (head, relation), where words count from 1 and the root is 0. A model of nested entities gives
        a list of (first word, one past the last, type).

        Each sentence stands alone, unless `document` says that they are one running text.

        `known` has an entry for each sentence, which is held fixed while the rest is decoded. It is None; or a tag for
        each token, with "?" for unknown; or spans as (start, end, type), where the type "O" means no entity. For a
        dependency parser it is a head, a (head, relation) or None for each word.

        `rules` are a dict or a YAML file, and take the place of those that the model was saved with. Under rules, each
        result has `broken`, which names those that it breaks, and `enforced`, which names those that changed it.
        """
        model = self._model
        with model.making_objects():
            inputs, held = self._inputs(sentences, document, known, rules)
            predictions = model.predict(inputs, held)
            return self._with_verdicts(map(model.for_python, predictions), held, lambda: predictions)

    def marginals(
        self,
        sentences: Iterable[object],
        *,
        document: bool = False,
        known: Given = None,
        rules: GivenRules | None = None,
    ) -> list[Any]:
        """Return the probabilities of each sentence's parts.

        A tagger gives a dict by tag for each token, and a classifier one by label. A dependency parser gives a dict by
        head for each word. A constituency parser or a model of nested entities gives one by (first word, one past the
        last, label), without the spans below 1e-6.
        """
        model = self._probabilistic()
        inputs, held = self._inputs(sentences, document, known, rules)
        found = (one for batch in model.batches(inputs, held) for one in model.marginals(*batch))
        return self._with_verdicts(found, held, lambda: model.predict(inputs, held))

    def nbest(
        self,
        sentences: Iterable[object],
        n: int,
        *,
        document: bool = False,
        known: Given = None,
        rules: GivenRules | None = None,
    ) -> list[list[tuple[Any, float]]]:
        """Return up to n pairs of a prediction and its probability for each sentence, the best first.

        For a string, a prediction is the list of the whole text's entities.
        """
        if as_whole("n", n) > MOST_BEST:
            raise InputError(f"n must be at most {MOST_BEST:,}, got {n}")
        model = self._probabilistic()
        sentences = list(model.sentences_in(_as_list(sentences)))
        are_strings = [isinstance(sentence, str) for sentence in sentences]
        if isinstance(model, TokenModel) and any(are_strings):
            if not all(are_strings):
                raise InputError("nbest gives entities for strings and tags for lists of tokens; give only one kind")
            return Texts(model, self._texts(sentences), known, self._rules(rules)).ranked(n)
        inputs, held = self._inputs(sentences, document, known, rules)
        rankings = [ranked for batch, fixed in model.batches(inputs, held) for ranked in model.nbest(batch, n, fixed)]
        found: list[list[tuple[Any, float]]] = [
            [(model.for_python(prediction), p) for prediction, p in ranked] for ranked in rankings
        ]
        if not _is_ruled(held):
            return found
        for rank in range(max(map(len, rankings))):
            verdicts = self._verdicts(held, [ranked[rank % len(ranked)][0] for ranked in rankings], warns=rank == 0)
            for ranked, verdict in zip(found, verdicts):
                if rank < len(ranked):
                    ranked[rank] = Ruled(ranked[rank][0], verdict), ranked[rank][1]
        return [Ruled(ranked, ranked[0][0].verdict) for ranked in found]

    def entities(
        self,
        texts: Iterable[object],
        *,
        known: Given = None,
        rules: GivenRules | None = None,
        min_confidence: float | None = None,
    ) -> list[list[Entity]]:
        """Find a tagger's entities in each text.

        A string may be a sentence or a book. It is cut into sentences and tokens as the training data was, and its
        entities' `start` and `end` count characters. A list of tokens is one sentence, and there they count tokens.

        `known` has for each text the spans to hold fixed, as (start, end, type). `rules` are as for `predict`.
        Confidences are given both.

        With `min_confidence`, it returns every span that has at least this confidence. Such spans may overlap.
        """
        prepared = Texts(self._probabilistic(), self._texts(texts), known, self._rules(rules))
        return (
            prepared.entities()
            if min_confidence is None
            else prepared.likely(as_share("min_confidence", min_confidence))
        )

    def explain(
        self, texts: Iterable[object], spans: Given = None, *, rules: GivenRules | None = None
    ) -> list[list[Explanation]]:
        """Explain each entity of each text by the best rival reading, and the features that decide between the two.

        `spans` asks about other spans. It has a list for each text, of (start, end) or (start, end, type).
        """
        return Texts(self._probabilistic(), self._texts(texts), None, self._rules(rules)).explained(spans)

    def tokens(self, text: str) -> list[list[str]]:
        """Show how a tagger cuts a text: as a list of sentences, each a list of tokens."""
        if not isinstance(text, str):
            raise InputError(f"tokens takes one text as a string, got {text!r:.60}")
        if not isinstance(self._model, TokenModel):
            raise InputError(f"tokens is for taggers, and this model's task is {self._model.kind}")
        return [sentence.words for sentence in raw_sentences([text], self._model.layout.cutting)]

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
        return Texts(self._probabilistic(), self._texts(texts), None, Rules()).uncertainty()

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
        rules: GivenRules | None = None,
        against: "Predictor | PathLike | None" = None,
        thresholds: bool | Sequence[float] = False,
        **layout: object,
    ) -> Json:
        """Score the model on labelled data, which is as for `structeg.fit`. It gives what `evaluate --json` does.

        The main score has a 95% interval, such as `f1_interval`. `against` is another model, which obeys its own
        rules. It adds `difference` and `difference_interval`.
        `thresholds` adds precision and recall at several confidences, or at those that it lists.
        """
        if not isinstance(html, str | os.PathLike | None):
            raise InputError(f"html must be the path of a file to write, got {html!r:.60}")
        if not isinstance(against, Predictor | str | os.PathLike | None):
            raise InputError(f"against must be a model or its folder, got {against!r:.60}")
        longest = None if max_length is None else as_whole("max_length", max_length)
        reader = _reader("evaluate", layout, encoding)
        data = list(data) if isinstance(data, Iterator) else data

        def evaluated(predictor: Predictor, given: GivenRules | None) -> Evaluation:
            obeyed = predictor._rules(given)
            return Evaluation(
                predictor._model, reader.held_out(predictor._model, data, longest, "data"), strict, obeyed
            )

        evaluation = evaluated(self, rules)
        if against is not None:
            evaluation.compare_with(evaluated(against if isinstance(against, Predictor) else load(against), None))
        if html is not None:
            evaluation.write_page(
                html, os.path.basename(data) if isinstance(data, str | os.PathLike) else "the examples"
            )
        return evaluation.result(errors, confusion, thresholds)

    def threshold(
        self,
        data: Data,
        *,
        precision: float | None = None,
        recall: float | None = None,
        rules: GivenRules | None = None,
        encoding: str = "utf-8",
        **layout: object,
    ) -> float:
        """Find a `min_confidence` at which this precision or recall holds on new text, nine times in ten.

        `data` must be of the same kind as that text, and must not have trained the model. If it cannot support the
        wish, an `InputError` says what it can. For a precision, the result is at least 0.5.
        """
        wanted = wanted_measure(precision, recall)
        model, obeyed = self._probabilistic(), self._rules(rules)
        sentences = _reader("threshold", layout, encoding).held_out(model, data, name="data")
        return Evaluation(model, sentences, False, obeyed).threshold(*wanted)

    def suspects(self, data: Data, *, encoding: str = "utf-8", **layout: object) -> list[Suspect]:
        """Rank labelled sentences, such as the training data, by how likely their labels are wrong, the worst first."""
        model = self._probabilistic()
        return suspects(model, _reader("suspects", layout, encoding).held_out(model, data, name="data"))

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

    def _rules(self, given: GivenRules | None) -> Rules:
        """Return the rules of a call. The latest are remembered, since a server gives the same ones again and again."""
        if given is None:
            return self._model.rules
        entries = read_rules(given)
        if (latest := self._latest_rules)[0] != entries:
            self._latest_rules = latest = entries, self._model.checked_rules(entries)
        return latest[1]

    def _inputs(
        self, sentences: Iterable[object], document: bool, known: Given, given_rules: GivenRules | None
    ) -> tuple[list[Inputs], Known]:
        model = self._model
        rules = self._rules(given_rules)
        inputs = self._checked(sentences, model.checked)
        inputs = linked(inputs) if document and model.reads_documents else inputs
        if known is None and not rules:
            return inputs, None
        reader = KnownReader(model, [None] * len(inputs) if known is None else known, len(inputs))
        held = [reader.of_tokens(one, model.count_tokens(one)) for one in inputs]
        if not rules:
            return inputs, held
        ruled = [sentence or Sentence(one, 0, model.count_tokens(one)) for sentence, one in zip(held, inputs)]
        for number, text in enumerate([ruled] if document else ([sentence] for sentence in ruled), 1):
            put_under(rules, text, place_of(number))
        return inputs, ruled

    def _with_verdicts(self, results: Iterable[Any], held: Known, predict: Callable[[], Sequence[object]]) -> list[Any]:
        """List the sentences' results. Under rules, each list among them has the verdict on its prediction."""
        if not _is_ruled(held):
            return list(results)
        pairs = zip(results, self._verdicts(held, predict(), warns=True))
        return [Ruled(result, verdict) if isinstance(result, list) else result for result, verdict in pairs]

    def _verdicts(self, sentences: Sequence[Sentence], predictions: Sequence[object], warns: bool) -> list[Verdict]:
        """Give each sentence the verdict on its text."""
        verdicts = verdicts_by_text(sentences, (self._model.as_prediction(one).spans for one in predictions), warns)
        return [verdicts[sentence.ruled] for sentence in sentences if sentence.ruled]

    def _checked(self, sentences: Iterable[object], check: Callable[[object], Checked]) -> list[Checked]:
        examples = Examples(INPUT, self._model.sentences_in(_as_list(sentences)))
        return [examples.checking(check, sentence) for sentence in examples]


def _reader(method: str, layout: Json, encoding: str) -> DataReader:
    if unknown := layout.keys() - set(LAYOUT_OPTIONS):
        raise InputError(f"{method} has no option {', '.join(sorted(unknown))}")
    return DataReader(layout, encoding)


def _as_list(sentences: Iterable[object]) -> Iterable[object]:
    if isinstance(sentences, str | Mapping) or not isinstance(sentences, Iterable):
        raise InputError(f"the model takes a list of sentences, got {sentences!r:.60}")
    return sentences


def _is_ruled(held: Known) -> TypeGuard[Sequence[Sentence]]:
    return bool(held and text_of(held[0]))


def load(
    folder: PathLike, *, scorer: "Maker | None" = None, backbone: "Maker | None" = None, precision: str = "auto"
) -> Predictor:
    """Open a saved model, or the one in a checkpoint. No code in it runs, and a sparse model imports no torch.

    A network of your own needs its `scorer`, and its `backbone` unless that was a `WordEncoder`. Each is a class or
    its name, such as "mine.Net", and gets the data's sizes and the arguments of its config. Or it is a module, which
    gets the weights.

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


def open_model(path: PathLike, scorer: "Maker | None" = None, backbone: "Maker | None" = None) -> Model:
    """Open a model's folder, a checkpoint, or a model file of CRFsuite's. Only a user's network needs its classes."""
    makers = {"scorer": scorer, "backbone": backbone}
    if not os.path.isfile(path):
        state = storage.read(path)
        if "network" not in state.settings:
            return restore(state, path)
        from structeg.models.custom.model import from_folder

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
    from structeg.models.custom.model import from_checkpoint

    return from_checkpoint(checkpoint, path, makers)
