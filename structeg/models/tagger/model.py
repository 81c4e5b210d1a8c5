"""A linear-chain tagger: its tags, entities and probabilities, and their scores against gold tags."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, groupby, islice, pairwise, repeat
from typing import ClassVar, cast

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Entity, EntityTable, Inputs, Prediction, Sentence, words_in
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Features
from structeg.linear.matrix import FeatureMatrix
from structeg.models.base import Extras, Known, RankedEntities
from structeg.models.calibration import Calibration, LogLoss, binary_surprise, evenly_spread
from structeg.models.explanation import Asked, Explanation, span_of
from structeg.models.ruling import as_text, note_unruled, text_of
from structeg.models.tagger import explain
from structeg.models.tagger.chain import ChainModel
from structeg.models.tagger.evidence import EvidenceReader
from structeg.models.tagger.likely import likely_spans
from structeg.models.tagger.posterior import Posteriors, best_chain
from structeg.models.tagger.ruled import RuleAutomata, RuledChain, check_size
from structeg.models.tagger.tokens import LEAST_RIVAL, LabelOdds
from structeg.text import mistakes
from structeg.text.hints import NO_HINTS
from structeg.text.metrics import Confusion, Scores, confusion_matrix, counted_spans, definite_tags, rates, score_tags
from structeg.text.numbering import Numbering
from structeg.text.rules import GivenRules, Rule, RuledText, Rules
from structeg.text.tags import BARE, Span

_MOST_CALIBRATED_PAIRS = 2e9  # tokens × K², which bounds the time where labels are many
Group = Posteriors | RuledChain


class Tagger(ChainModel):
    kind = "tagger"
    most_calibrated: ClassVar[int] = 20_000  # tokens
    ranks_whole_texts = True
    _compiled: RuleAutomata | None = None  # the latest rules

    @property
    def metric(self) -> str:
        return "accuracy" if self.tagging.scheme is None else "f1"

    @cached_property
    def types(self) -> list[str]:
        return [kind for kind in dict.fromkeys(self._kinds) if kind is not None]

    # Prediction.

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        if known is not None:
            groups = (found for batch in self.batches(inputs, known) for found in self.groups(*batch))
            return [tags for paths, group in groups for tags in self.tag_lists(paths, group.starts)]
        is_plain = self.sparse is None and not self.scores.stepwise
        if len(inputs) != 1 or not isinstance(self.features, NamedAttributes) or not is_plain:
            return super().predict(inputs)
        return [self.tags(best_chain(*self.features.look_up_few(cast(list, inputs[0])), self.weights, self.legal))]

    def decode(self, prepared: FeatureMatrix) -> list[list[str]]:
        return self.tag_lists(self.best_paths(prepared), prepared.items[0])

    def tags(self, path: Sequence[int] | Array) -> list[str]:
        return self.tag_lists(np.asarray(path, np.int64), np.array([0, len(path)]))[0]

    def tag_lists(self, paths: Array, starts: Array) -> list[list[str]]:
        """Turn the state numbers of sentences with these `starts` into tags in the user's scheme."""
        tags = self._tags_by_state.take(paths)
        if self.tagging.scheme in ("IOB1", "IOE1"):  # These mark an edge only between two chunks of one type.
            kinds = self.kind_numbers[paths]
            touches = np.zeros(len(paths) + 1, np.bool_)
            touches[1:-1] = kinds[1:] == kinds[:-1]
            touches[starts] = False
            is_marked = touches[:-1] if self.tagging.scheme == "IOB1" else touches[1:]
            tags = np.where(is_marked, tags, self._unmarked_by_state.take(paths))
        listed = tags.tolist()
        return [listed[begin:end] for begin, end in pairwise(starts.tolist())]

    def groups(self, inputs: Sequence[Inputs], known: Known = None) -> Iterator[tuple[Array, Group]]:
        """Give the inputs' best state numbers and their distributions, some sentences or one ruled text at a time."""
        if known is None:
            yield from self._free_groups(inputs)
            return
        remaining = self._given_labels(inputs, known)
        for text, members in groupby(known, text_of):
            sentences = cast(list[Sentence], list(members))
            singles = islice(remaining, len(sentences))
            if text is None or not (length := sum(sentence.length for sentence in sentences)):
                yield from singles
                continue
            check_size(text.place, length, len(sentences), len(self.states))
            paths, unruled = zip(*singles)
            note_unruled(text, sentences, [self.tagging.spans(self.tags(path)) for path in paths])
            group = self._ruled(Posteriors.joined(unruled), text, sentences)
            yield group.best_paths(), group

    def surprises(self, inputs: Sequence[Inputs], known: Known = None) -> list[float]:
        return [single.surprise(path) for path, single in self._given_labels(inputs, known)]

    def checked_rules(self, given: GivenRules) -> Rules:
        rules = Rules.of(given, self.types)
        if rules.forms and not isinstance(self.features, Features):
            raise InputError(f"the rule {rules.forms[0]} needs words, and this model reads attributes or vectors")
        return rules

    @cached_property
    def evidence(self) -> EvidenceReader:
        return EvidenceReader(self)

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[dict[str, float]]]:
        return [
            [dict(zip(self.labels, row)) for row in rows.tolist()]
            for _, group in self.groups(inputs, known)
            for rows in _pieces(self.label_marginals(group), group.starts)
        ]

    def label_marginals(self, group: Group) -> Array:
        marginals = group.token_marginals()
        return marginals @ (self.label_of[:, None] == np.arange(len(self.labels))) if self.scores.bioes else marginals

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[list[str], float]]]:
        return [
            [(self.tags(path), probability) for path, probability in ranked]
            for _, group in self.groups(inputs, known)
            for ranked in group.ranked(count)
        ]

    def ranked_entities(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[RankedEntities]:
        found: list[RankedEntities] = []
        for _, group in self.groups(inputs, known):
            rankings = list(group.ranked(count))
            sentences = inputs[len(found) : len(found) + len(rankings)]
            by_rank = []
            for rank in range(max(map(len, rankings))):  # A sentence with fewer paths repeats them, unused.
                paths = np.concatenate([ranked[rank % len(ranked)][0] for ranked in rankings])
                by_rank.append(self.entity_lists(iter(sentences), paths, group))
            for readings, ranked in zip(zip(*by_rank), rankings):
                found.append([(entities, probability) for entities, (_, probability) in zip(readings, ranked)])
        return found

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        remaining = iter(inputs)
        return [entities for found in self.groups(inputs, known) for entities in self.entity_lists(remaining, *found)]

    def entity_table(self, inputs: Sequence[Inputs]) -> EntityTable:
        tables = []
        starts = [0]
        for paths, group in self.groups(inputs):
            tables.append(self._table(paths, group))
            starts.append(starts[-1] + len(paths))
        return EntityTable.joined(tables, starts)

    def likely_entities(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[list[Entity]]:
        remaining = iter(inputs)
        found = []
        for paths, group in self.groups(inputs, known):
            table = likely_spans(self, group, self._table(paths, group), least)
            found += self._listed(remaining, table, group.starts)
        return found

    def likely_parts(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[dict[Span, float]]:
        """Return the entities' probabilities. With plain labels, each token's label is one, also in a signal."""
        if self.tagging.scheme is not None:
            found = self.likely_entities(inputs, least, known)
            return [{span_of(entity): entity.confidence for entity in entities} for entities in found]
        is_counted = np.array(self.labels) != self.tagging.outside
        return [
            {(t, t + 1, self.labels[k]): rows[t, k] for t, k in np.argwhere((rows >= least) & is_counted).tolist()}
            for _, group in self.groups(inputs, known)
            for rows in _pieces(self.label_marginals(group), group.starts)
        ]

    def label_odds(self, sentences: Sequence[Sentence]) -> list[list[LabelOdds]]:
        numbers = Numbering.of(self.labels)
        roles = list(map(self.tagging.role, self.labels))
        groups = self.groups([sentence.inputs for sentence in sentences])
        marginals = (rows for _, group in groups for rows in _pieces(self.label_marginals(group), group.starts))
        found = []
        for sentence, rows in zip(sentences, marginals):
            tags = definite_tags(sentence.labels, self.tagging, sentence.hints)
            explicit = self.tagging.explicit().convert([tag or self.tagging.outside for tag in tags])
            words = sentence.words if isinstance(self.features, Features) else repeat("")
            choices = []
            for word, tag, label, row in zip(words, tags, explicit, rows):
                if tag is None:
                    continue
                prefix, kind = self.tagging.role(label)
                given = numbers.get(label, -1)
                likely = [k for k in (row > LEAST_RIVAL).nonzero()[0].tolist() if k != given]
                rivals = [(roles[k][1], float(row[k]), roles[k][0] == prefix) for k in likely]
                choices.append(LabelOdds(word, kind, float(row[given]) if given >= 0 else 0.0, rivals))
            found.append(choices)
        return found

    def explanations(
        self, inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known = None
    ) -> list[list[Explanation]]:
        return explain.explanations(self, inputs, asked, known)

    def states_of_span(self, kind: str, length: int) -> list[int] | None:
        """Return the states that make a span an entity of this type, or None if the model lacks one."""
        is_chunk = self.tagging.scheme == BARE or (self.tagging.scheme is not None and kind not in self.states)
        tags = self.state_tagging.of_spans([(0, length, kind)], length) if is_chunk else [kind] * length
        is_possible = set(tags) <= set(self.states) and self.spans(tags) == [(0, length, kind)]
        return list(map(self.states.index, tags)) if is_possible else None

    def spans_in(self, paths: Array, starts: Array) -> tuple[Array, Array]:
        """Return where the entities begin and end, in the state numbers of sentences with these `starts`."""
        is_edge = np.empty(len(paths) + 1, np.bool_)
        is_edge[1:-1] = self.separate[paths[:-1], paths[1:]]
        is_edge[starts] = True
        (edges,) = is_edge.nonzero()
        (kept,) = self._is_in_entity[paths[edges[:-1]]].nonzero()
        return edges[kept], edges[kept + 1]

    def _table(self, paths: Array, group: Group) -> EntityTable:
        """Return the paths' entities. A confidence is the probability of exactly that span and type."""
        begins, ends = self.spans_in(paths, group.starts)
        confidences = group.span_probabilities(paths, begins, ends, self.separate)
        return EntityTable(begins, ends, self._kinds.take(paths[begins]).tolist(), confidences)

    def entity_lists(self, inputs: Iterator[Inputs], paths: Array, group: Group) -> list[list[Entity]]:
        """Return the entities of each of the group's sentences, which are the next of the inputs."""
        return self._listed(inputs, self._table(paths, group), group.starts)

    def _listed(self, inputs: Iterator[Inputs], table: EntityTable, starts: Array) -> list[list[Entity]]:
        owners = starts.searchsorted(table.begins, "right") - 1
        places = ((edges - starts[owners]).tolist() for edges in (table.begins, table.ends))
        sentences = list(islice(inputs, len(starts) - 1))
        found: list[list[Entity]] = [[] for _ in sentences]
        has_words = isinstance(self.features, Features)
        for owner, label, begin, end, chance in zip(owners.tolist(), table.labels, *places, table.confidences.tolist()):
            text = " ".join(words_in(sentences[owner])[begin:end]) if has_words else ""
            found[owner].append(Entity(text, label, begin, end, chance))
        return found

    # Scores and calibration.

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[list[str]], strict: bool = False) -> Scores:
        gold = [sentence.labels for sentence in sentences]
        untagged = [sentence.untagged for sentence in sentences]
        return score_tags(gold, predictions, self.tagging, strict, untagged, [sentence.hints for sentence in sentences])

    def compare(self, sentence: Sentence, prediction: list[str], strict: bool) -> mistakes.ComparedSentence:
        words = self.words_for_display(sentence.inputs)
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
        remaining = iter(inputs)
        for paths, group in self.groups(inputs, known):
            marginals = self.label_marginals(group) if extras.confidences else None
            predictions = self._predictions(paths, group.starts, marginals)
            if extras.entities:
                for prediction, entities in zip(predictions, self.entity_lists(remaining, paths, group)):
                    prediction.entities = entities
            if not extras.nbest:
                yield from predictions
                continue
            for prediction, ranked, edges in zip(predictions, group.ranked(extras.nbest), pairwise(group.starts)):
                if length := edges[1] - edges[0]:
                    of_sentence = None if marginals is None else marginals[slice(*edges)]
                    nbest = [(self._predictions(path, np.array([0, length]), of_sentence)[0], p) for path, p in ranked]
                    prediction = replace(prediction, nbest=nbest)
                yield prediction

    def _predictions(self, paths: Array, starts: Array, marginals: Array | None) -> list[Prediction]:
        """Return each sentence's tags. Given the labels' `marginals`, those with tokens have their confidences."""
        predictions = list(map(self.as_prediction, self.tag_lists(paths, starts)))
        if marginals is not None:
            on_paths = marginals[np.arange(len(paths)), self.label_of[paths]]
            for prediction, confidences in zip(predictions, _pieces(on_paths, starts)):
                prediction.confidences = confidences if len(confidences) else None
        return predictions

    def judge(self, sentences: Sequence[Sentence]) -> Callable[[], float]:
        """Where every gold tag is known, count with arrays. That takes a tenth of the time of `score`."""
        if any(s.is_incomplete or s.untagged or s.hints is not NO_HINTS for s in sentences) or self.needs_torch:
            return super().judge(sentences)
        matrix = self.prepare([sentence.inputs for sentence in sentences])
        starts = matrix.items[0]
        if self.tagging.scheme is None:
            tags = Numbering.of(self.states).numbers(chain.from_iterable(s.labels for s in sentences), grow=False)
            return lambda: float(np.mean(self.best_paths(matrix) == tags))
        gold = {
            (start + begin, start + end, kind)
            for sentence, start in zip(sentences, starts.tolist())
            for begin, end, kind in self.tagging.spans(sentence.whole_tags)
        }

        def f1() -> float:
            paths = self.best_paths(matrix)
            begins, ends = self.spans_in(paths, starts)
            found = zip(begins.tolist(), ends.tolist(), self._kinds.take(paths[begins]).tolist())
            return rates(sum(map(gold.__contains__, found)), len(begins), len(gold))["f1"]

        return f1

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        gold = {label for sentence in sentences for label in sentence.labels if label is not None}
        if self.tagging.scheme is None:
            return sorted(gold.difference(self.labels))
        known = {self.tagging.role(label)[1] for label in self.labels}
        kinds = {label: self.tagging.role(label)[1] for label in gold.difference(self.labels)}
        return sorted(label for label, kind in kinds.items() if kind not in known or kind == label)

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        """Return the log loss of the predicted tags' confidences. It holds a few sentences' scores at a time."""
        most = min(self.most_calibrated, _MOST_CALIBRATED_PAIRS / len(self.states) ** 2)
        sentences = evenly_spread(sentences, most)
        matrix = self.prepare([sentence.inputs for sentence in sentences])
        return self.log_loss_of(sentences, self.best_paths(matrix), partial(self.scored, matrix))

    def log_loss_of(
        self, sentences: Sequence[Sentence], paths: Array, groups: Callable[[], Iterable[Posteriors]]
    ) -> LogLoss:
        """Return the log loss of the best paths' confidences, given a function for the sentences' distributions."""
        predicted = self.label_of[paths]
        starts = starts_of([sentence.length for sentence in sentences])
        judged = []
        shares = []
        for sentence, start, labels in zip(sentences, starts, _pieces(predicted, starts)):
            tokens, right = self.evidence.judged(sentence, [self.labels[label] for label in labels.tolist()])
            judged.append(start + tokens)
            shares += right
        places, truths = np.concatenate(judged), np.array(shares)

        def loss(calibration: Calibration) -> float:
            confidences = np.empty(len(predicted))
            done = 0
            for group in groups():
                marginals = self.label_marginals(group.sharpened(calibration.sharpness))
                rows = slice(done, done + len(marginals))
                confidences[rows] = marginals[np.arange(len(marginals)), predicted[rows]]
                done = rows.stop
            return binary_surprise(confidences[places], truths)

        return loss

    # Internals.

    def _free_groups(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Array, Posteriors]]:
        matrix = self.prepare(inputs)
        paths = None if self.sparse is None else _pieces(self.best_paths(matrix), matrix.items[0])
        for group in self.scored(matrix):
            yield group.best_paths() if paths is None else next(paths), group.sharpened(self.sharpness)

    def _given_labels(self, inputs: Sequence[Inputs], known: Known) -> Iterator[tuple[Array, Posteriors]]:
        """Give each input's best state numbers and its distribution, given its known labels and under no rules."""
        groups = self._free_groups(inputs)
        singles = chain.from_iterable(zip(_pieces(paths, group.starts), group.each()) for paths, group in groups)
        for (path, single), sentence in zip(singles, known or repeat(None)):
            if sentence is not None and sentence.labels:
                single = single.given(self.evidence.to_hold(sentence))
                path = single.best_paths()
            yield path, single

    def _ruled(self, group: Posteriors, text: RuledText, sentences: Sequence[Sentence]) -> RuledChain:
        if (compiled := self._compiled) is None or compiled.rules is not text.rules:
            self._compiled = compiled = RuleAutomata(text.rules, self._kinds.tolist(), self.separate)
        spelled = [
            (*as_text(sentence), start) for sentence, start in zip(sentences, group.starts.tolist()) if text.rules.forms
        ]

        def allowed(rule: Rule) -> Iterator[tuple[int, int]]:
            for written, tokens, start in spelled:
                yield from ((start + begin, start + end) for begin, end in rule.allowed_spans(written, tokens))

        return RuledChain(group, compiled, allowed, text.place)

    @cached_property
    def _tags_by_state(self) -> Array:
        return np.array(self.labels, object)[self.label_of]

    @cached_property
    def _unmarked_by_state(self) -> Array:
        return np.array(list(map(self.tagging.inside, self._tags_by_state)), object)

    @cached_property
    def _kinds(self) -> Array:
        """Each state's type of entity, or None."""
        return np.array([next((kind for *_, kind in self.spans([state])), None) for state in self.states], object)

    @cached_property
    def kind_numbers(self) -> Array:
        return Numbering().numbers(self._kinds)

    @cached_property
    def _is_in_entity(self) -> Array:
        return np.array([kind is not None for kind in self._kinds])


def _pieces(values: Array, starts: Array) -> Iterator[Array]:
    return (values[begin:end] for begin, end in pairwise(starts.tolist()))
