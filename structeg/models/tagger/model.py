"""A linear-chain tagger: its tags, entities and probabilities, and their scores against gold tags."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise, repeat
from typing import ClassVar, cast

import numpy as np

from structeg.arrays import Array
from structeg.io.sentences import Entity, Inputs, Prediction, Sentence, words_in
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Features
from structeg.linear.matrix import FeatureMatrix
from structeg.models.base import Extras, Known
from structeg.models.calibration import Calibration, LogLoss, binary_surprise, evenly_spread
from structeg.models.tagger.chain import ChainModel
from structeg.models.tagger.evidence import EvidenceReader
from structeg.models.tagger.posterior import Posterior, best_chain
from structeg.text import mistakes
from structeg.text.metrics import Confusion, Scores, confusion_matrix, counted_spans, score_tags

_MOST_CALIBRATED_PAIRS = 2e9  # tokens × K², which bounds the time where labels are many


class Tagger(ChainModel):
    kind = "tagger"
    most_calibrated: ClassVar[int] = 20_000  # tokens

    @property
    def metric(self) -> str:
        return "accuracy" if self.tagging.scheme is None else "f1"

    @property
    def has_chunks(self) -> bool:
        """Whether an entity can have several tokens."""
        return self.tagging.scheme is not None

    # Prediction.

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        if known is not None:
            paths = (path for batch in self.batches(inputs, known) for path, _ in self.posteriors(*batch))
            return [self.tags(path.tolist()) for path in paths]
        is_plain = self.sparse is None and not self.scores.stepwise
        if len(inputs) != 1 or not isinstance(self.features, NamedAttributes) or not is_plain:
            return super().predict(inputs)
        path = best_chain(*self.features.look_up_few(cast(list, inputs[0])), self.weights, self.legal)
        return [self.tags(path.tolist())]

    def decode(self, prepared: FeatureMatrix) -> list[list[str]]:
        chains = self.chains(prepared)
        self._decode_into(prepared, chains)
        numbers = chains.labels.tolist()
        return [self.tags(numbers[begin:end]) for begin, end in pairwise(chains.starts.tolist())]

    def tags(self, path: list[int]) -> list[str]:
        """Turn state numbers into tags in the user's scheme."""
        tags = list(map(self.states.__getitem__, path))
        return self.tagging.convert(tags) if self._converts else tags

    def posteriors(self, inputs: Sequence[Inputs], known: Known = None) -> Iterator[tuple[Array, Posterior | None]]:
        """Give each input's best state numbers and its distribution, which is None if it has no tokens."""
        for (path, posterior), sentence in zip(self._free_posteriors(inputs), known or repeat(None)):
            if posterior is not None and sentence is not None:
                posterior = posterior.given(self.evidence.to_hold(sentence))
                path = posterior.best_path()
            yield path, posterior

    def surprises(self, inputs: Sequence[Inputs], known: Known = None) -> list[float]:
        return [
            0.0 if posterior is None else posterior.surprise(path) for path, posterior in self.posteriors(inputs, known)
        ]

    @cached_property
    def evidence(self) -> EvidenceReader:
        return EvidenceReader(self)

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[dict[str, float]]]:
        return [
            []
            if posterior is None
            else [dict(zip(self.labels, row)) for row in self.label_marginals(posterior).tolist()]
            for _, posterior in self.posteriors(inputs, known)
        ]

    def label_marginals(self, posterior: Posterior) -> Array:
        if not self.scores.bioes:
            return posterior.marginals
        return posterior.marginals @ (self.label_of[:, None] == np.arange(len(self.labels)))

    def confidences(self, path: Sequence[int] | Array, posterior: Posterior) -> Array:
        """Return the probability of each token's tag."""
        return self.label_marginals(posterior)[np.arange(len(path)), self.label_of[path]]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[list[str], float]]]:
        return [
            [([], 1.0)] if posterior is None else [(self.tags(path), p) for path, p in posterior.best(count)]
            for _, posterior in self.posteriors(inputs, known)
        ]

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        return [
            [] if posterior is None else self.entities_of(one, path, posterior)
            for one, (path, posterior) in zip(inputs, self.posteriors(inputs, known))
        ]

    def entities_of(self, inputs: Inputs, path: Array, posterior: Posterior) -> list[Entity]:
        """Return a path's entities. A confidence is that the tags are these, and no neighbour carries it on."""
        entities = []
        for begin, end, label in self.spans(self.tags(path.tolist())):
            if self.has_chunks:
                before = np.ascontiguousarray(self.separate[:, path[begin]])
                confidence = posterior.span_probability(path, begin, end, before, self.separate[path[end - 1]])
            else:
                confidence = float(posterior.marginals[begin, path[begin]])
            text = " ".join(words_in(inputs)[begin:end]) if isinstance(self.features, Features) else ""
            entities.append(Entity(text, label, begin, end, confidence))
        return entities

    # Scores and calibration.

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[list[str]], strict: bool = False) -> Scores:
        gold = [sentence.labels for sentence in sentences]
        untagged = [sentence.untagged for sentence in sentences]
        return score_tags(gold, predictions, self.tagging, strict, untagged, [sentence.hints for sentence in sentences])

    def compare(self, sentence: Sentence, prediction: list[str], strict: bool) -> mistakes.ComparedSentence:
        has_words = isinstance(self.features, Features)
        words = sentence.words if has_words else [f"#{t}" for t in range(1, sentence.length + 1)]
        gold, predicted = counted_spans(sentence.labels, prediction, self.tagging, strict, sentence.hints)
        matches = mistakes.compare([*gold, *sentence.untagged], predicted)
        return mistakes.ComparedSentence(sentence.line, sentence.place, words, matches)

    def confusion_matrix(self, sentences: Sequence[Sentence], predictions: Sequence[list[str]]) -> Confusion | None:
        return None if self.tagging.scheme else confusion_matrix([s.labels for s in sentences], predictions)

    def as_prediction(self, predicted: list[str]) -> Prediction:
        return Prediction(predicted, self.tagging)

    def annotate(self, inputs: Sequence[Inputs], known: Known, extras: Extras) -> Iterator[Prediction]:
        if not any(extras):
            yield from super().annotate(inputs, known, extras)
            return
        for one, (path, posterior) in zip(inputs, self.posteriors(inputs, known)):
            if posterior is None:
                yield self.as_prediction([])
                continue
            prediction = self._path_as_prediction(path.tolist(), posterior, extras)
            if extras.entities:
                prediction.entities = self.entities_of(one, path, posterior)
            if extras.nbest:
                ranked = posterior.best(extras.nbest)
                prediction.nbest = [(self._path_as_prediction(other, posterior, extras), p) for other, p in ranked]
            yield prediction

    def _path_as_prediction(self, path: list[int], posterior: Posterior, extras: Extras) -> Prediction:
        confidences = self.confidences(path, posterior) if extras.confidences else None
        return Prediction(self.tags(path), self.tagging, confidences=confidences)

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        gold = {label for sentence in sentences for label in sentence.labels if label is not None}
        if self.tagging.scheme is None:
            return sorted(gold.difference(self.labels))
        known = {self.tagging.role(label)[1] for label in self.labels}
        kinds = {label: self.tagging.role(label)[1] for label in gold.difference(self.labels)}
        return sorted(label for label, kind in kinds.items() if kind not in known or kind == label)

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        """Return the log loss of the predicted tags' confidences. It holds one sentence's scores at a time."""
        most = min(self.most_calibrated, _MOST_CALIBRATED_PAIRS / len(self.states) ** 2)
        sentences = evenly_spread(sentences, most)
        matrix = self.prepare([sentence.inputs for sentence in sentences])
        return self.log_loss_of(sentences, partial(self._posterior, matrix, self.chains(matrix)))

    def log_loss_of(self, sentences: Sequence[Sentence], posterior_at: Callable[[int, float], Posterior]) -> LogLoss:
        """Return the log loss of the predicted tags' confidences, given sentence i's distribution at any sharpness."""
        places = []
        shares = []
        for i, sentence in enumerate(sentences):
            predicted = self.label_of[posterior_at(i, 1.0).best_path()]
            tokens, right = self.evidence.judged(sentence, [self.labels[label] for label in predicted.tolist()])
            places.append((tokens, predicted[tokens]))
            shares += right

        def loss(calibration: Calibration) -> float:
            posteriors = (posterior_at(i, calibration.sharpness) for i in range(len(places)))
            confidences = [self.label_marginals(posterior)[place] for posterior, place in zip(posteriors, places)]
            return binary_surprise(np.concatenate(confidences), np.array(shares))

        return loss

    # Internals.

    def _free_posteriors(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Array, Posterior | None]]:
        matrix = self.prepare(inputs)
        chains = self.chains(matrix)
        self._decode_into(matrix, chains)
        for i, (begin, end) in enumerate(pairwise(chains.starts.tolist())):
            posterior = self._posterior(matrix, chains, i, self.sharpness) if end > begin else None
            yield chains.labels[begin:end], posterior

    @cached_property
    def _converts(self) -> bool:
        return self.state_tagging.scheme != self.tagging.scheme
