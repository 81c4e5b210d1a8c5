"""A tagger that takes what sklearn-crfsuite takes."""

import warnings
from collections.abc import Collection, Hashable, Iterable, Sequence, Sized
from itertools import chain
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from structeg.arrays import Array
from structeg.errors import InputError, check_positive
from structeg.estimators.solving import RandomState, register_with_eli5, solve
from structeg.io import migrations, storage
from structeg.io.examples import Examples
from structeg.io.files import PathLike
from structeg.io.layout import Layout
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.linear import templates
from structeg.linear.attributes import NamedAttributes, check_attributes
from structeg.linear.features import Features
from structeg.linear.matrix import FeatureMatrix, with_support
from structeg.models.options import ModelOptions, ObjectiveName
from structeg.models.predictor import pickled, unpickled
from structeg.models.registry import restore
from structeg.models.tagger.build import tagging_set
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import MatrixSet, label_set
from structeg.text.tags import Tagging, guess_tagging

_CRFSUITE_ONLY = """
    algorithm averaging c calibration_candidates calibration_eta calibration_max_trials calibration_rate
    calibration_samples delta epsilon error_sensitive gamma keep_tempfiles linesearch max_linesearch model_filename
    num_memories pa_type period trainer_cls variance verbose
"""


Tokens = Any  # one sequence, in any of the forms that `ChainTagger` names
Label = Any  # a string, or anything whose string tells it from the others
Labels = Iterable[Label]

migrations.admit_pickles_from_1()


class _Predictions(list[list[Label]]):
    """A list that NumPy takes as one object for each sequence, as `cross_val_predict` needs."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.fromiter(self, object, len(self))


class ChainTagger(BaseEstimator):
    """A linear-chain CRF or structured SVM, trained by EG.

    A sequence is a list of words, which get the built-in features; or a list with one dict, or one list of strings, for
    each token; or a dense array [T, D].

    Args:
        C, objective: as for `structeg.optim.EG`.
        tol: the relative duality gap at which to stop; by default 1e-2 for hinge and 1e-3 for the others.
        c1, c2: CRFsuite's L1 and L2 coefficients. With `c2`, C is 1/(2·c2).
        min_freq: pairs of attribute and label that are rarer than this get no weight.
        max_iterations: the most passes; 1000 if None.
        all_possible_states, all_possible_transitions: if False, only the pairs in the training data have weights.
        start_end: whether to learn scores for the first and the last label.
        constrained: whether to allow only the sequences that the tags' scheme allows.
        random_state: for the order of visits: a seed, a RandomState or None.

    CRFsuite's other settings are accepted, with a warning that they do nothing.

    >>> X, y = [[{"word": "Ada"}, {"word": "sings"}]], [["B-PER", "O"]]
    >>> ChainTagger().fit(X, y).predict_single([{"word": "Ada"}])
    ['B-PER']
    """

    def __init__(
        self,
        C: float = 1.0,
        objective: str = "log",
        tol: float | None = None,
        *,
        c1: float | None = None,
        c2: float | None = None,
        min_freq: float | None = None,
        max_iterations: int | None = None,
        all_possible_states: bool | None = True,
        all_possible_transitions: bool | None = True,
        start_end: bool = False,
        constrained: bool = False,
        random_state: RandomState = 0,
        **unused: object,
    ) -> None:
        self.C = C
        self.objective = objective
        self.tol = tol
        self.c1 = c1
        self.c2 = c2
        self.min_freq = min_freq
        self.max_iterations = max_iterations
        self.random_state = random_state
        self.all_possible_states = all_possible_states
        self.all_possible_transitions = all_possible_transitions
        self.start_end = start_end
        self.constrained = constrained
        if unknown := set(unused) - set(_CRFSUITE_ONLY.split()):
            raise TypeError(f"ChainTagger has no setting {', '.join(sorted(unknown))}")
        _ignore(unused)

    def set_params(self, **params: object) -> Self:
        _ignore(unused := params.keys() & _CRFSUITE_ONLY.split())
        return super().set_params(**{name: value for name, value in params.items() if name not in unused})

    def fit(
        self,
        X: Iterable[Tokens],
        y: Iterable[Labels],
        X_dev: Iterable[Tokens] | None = None,
        y_dev: Iterable[Labels] | None = None,
    ) -> Self:
        """Train on sequences and their labels. With `X_dev` and `y_dev`, `dev_score_` is their accuracy."""
        if (X_dev is None) != (y_dev is None):
            raise InputError("give both X_dev and y_dev, or neither")
        C = self._weight_of_losses()
        training_set = self._training_set(list(X), list(map(_labels_of_sequence, y)))
        options = ModelOptions("tagger", C, cast(ObjectiveName, self.objective), self.tol, l1=float(self.c1 or 0) * C)
        max_passes = 1000 if self.max_iterations is None else self.max_iterations
        self.report_ = solve(training_set, options, self.random_state, max_passes)
        self._tagger = cast(Tagger, training_set.model)
        self._tagger.drop_unused()
        if X_dev is not None and y_dev is not None:
            self.dev_score_ = self.score(X_dev, y_dev)
        return self

    def predict(self, X: Iterable[Tokens]) -> list[list[Label]]:
        """Return the best labels of each sequence."""
        if isinstance(X, str) or not isinstance(X, Iterable):
            raise InputError(f"predict takes a list of sentences, got {X!r:.60}")
        tagger = self._fitted()
        found = tagger.predict(list(map(tagger.checked, X)))
        originals = self._originals
        return _Predictions(found if originals is None else [[originals[tag] for tag in tags] for tags in found])

    def predict_single(self, xseq: Tokens) -> list[Label]:
        """Return the best labels of one sequence."""
        tagger = self._fitted()
        (tags,) = tagger.predict([tagger.checked(xseq)])
        return tags if self._originals is None else [self._originals[tag] for tag in tags]

    def predict_marginals(self, X: Iterable[Tokens]) -> list[list[dict[Label, float]]]:
        """Return, for each token of each sequence, the probability of each of `classes_`."""
        return _Predictions(map(self.predict_marginals_single, X))

    def predict_marginals_single(self, xseq: Tokens) -> list[dict[Label, float]]:
        """Return, for each token of one sequence, the probability of each of `classes_`."""
        tagger = self._fitted()
        (marginals,) = tagger.marginals([tagger.checked(xseq)])
        classes = self.classes_
        return [dict(zip(classes, token.values())) for token in marginals]

    def score(self, X: Iterable[Tokens], y: Iterable[Labels]) -> float:
        """Return the share of tokens that are labelled right."""
        pairs = zip(chain.from_iterable(self.predict(X)), chain.from_iterable(y), strict=True)
        return float(np.mean([found == wanted for found, wanted in pairs]))

    def save(self, folder: PathLike) -> None:
        """Write a model for `structeg.load`, and for the command line. Labels become strings."""
        storage.write(folder, self._fitted().state())

    @property
    def classes_(self) -> list[Label]:
        """A new list each time, since people remove "O" from it."""
        return [name if self._originals is None else self._originals.get(name, name) for name in self._fitted().labels]

    @property
    def state_features_(self) -> dict[tuple[Hashable, Label], float]:
        """The weights that are not zero, by (attribute, label). A dense input's attribute is its index."""
        tagger = self._fitted()
        dense = tagger.features is None
        wanted = slice(-tagger.scores.inputs, None) if dense else slice(tagger.token_attributes)
        rows, columns, values = tagger.nonzero(wanted)
        names = rows.tolist() if dense else tagger.attribute_names(rows)
        labels = map(self.classes_.__getitem__, columns.tolist())
        return dict(zip(zip(names, labels), values.tolist()))

    @property
    def transition_features_(self) -> dict[tuple[Label, Label], float]:
        """The weights that are not zero, by (from, to)."""
        matrix = self._fitted().transitions
        classes = self.classes_
        return {(classes[i], classes[j]): float(matrix[i, j]) for i, j in zip(*matrix.nonzero())}

    @property
    def attributes_(self) -> list[Hashable]:
        """These are the attributes that have a weight other than zero."""
        return list(dict.fromkeys(name for name, _ in self.state_features_))

    @property
    def num_attributes_(self) -> int:
        """The number of `attributes_`."""
        return len(self.attributes_)

    def __getstate__(self) -> Json:
        state = dict(super().__getstate__())
        if "_tagger" in state:
            state["_tagger"] = pickled(self._tagger)
        return state

    def __setstate__(self, state: Json) -> None:
        super().__setstate__(state)
        if (saved := state.get("_tagger")) is not None:
            released = migrations.pickled_tagger_from_1(saved)
            self._tagger = cast(Tagger, unpickled(saved) if released is None else restore(released, "the pickle"))

    def _fitted(self) -> Tagger:
        if not hasattr(self, "report_"):
            raise NotFittedError("this ChainTagger is not fitted yet; call fit first")
        return self._tagger

    def _weight_of_losses(self) -> float:
        if self.c1:
            check_positive("c1", self.c1)
        if self.c2 is None:
            check_positive("C", self.C)
            return float(self.C)
        if self.c2 == 0:
            raise InputError("c2 must be above 0, because EG's dual needs an L2 term; try 0.01")
        check_positive("c2", self.c2)
        if self.C != 1.0:
            raise InputError("give C or c2, not both")
        return 1 / (2 * float(self.c2))

    def _training_set(self, X: list[Tokens], y: list[list[Label]]) -> MatrixSet:
        if len(X) != len(y):
            raise InputError(f"X has {len(X)} sequences and y has {len(y)}")
        tagging, tags = self._tags(y)
        if any(
            isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "biuf" and len(tokens)
            for tokens in X
        ):
            raise InputError(
                "X needs an array [T, D] for each sequence, got one matrix; for one sequence give [X] and [y], and "
                "for independent rows use LinearClassifier"
            )
        sequences = [tokens if isinstance(tokens, Sized) else list(tokens) for tokens in X]
        tagger = self._tagger_for(sequences, label_set(tags, "y"), tagging)
        examples = Examples("X", sequences)
        inputs = []
        for tokens, row in zip(examples, tags):
            checked = examples.checking(tagger.checked, tokens)
            if len(tokens) != len(row):
                raise InputError(f"sequence {examples.number - 1} has {len(tokens)} tokens and {len(row)} labels")
            if row:
                inputs.append(checked)
        is_restricted = self.min_freq or False in (self.all_possible_states, self.all_possible_transitions)
        try:
            training_set = tagging_set(tagger, inputs, [row for row in tags if row])
        except InputError:
            for tokens in examples:  # Only now, since it reads every token again.
                examples.checking(check_attributes, tokens)
            raise
        labelled = zip(inputs, filter(None, tags))
        training_set.sentences = [Sentence(x, n, len(row), labels=list(row)) for n, (x, row) in enumerate(labelled, 1)]
        if is_restricted:
            training_set.sparse_states = 0
            scorer = training_set.scorer
            scorer.matrix = with_support(scorer.matrix, self._trainable(tagger, scorer.matrix, scorer.corpus.labels))
        return training_set

    def _tags(self, y: list[list[Label]]) -> tuple[Tagging, Sequence[Sequence[str]]]:
        """Turn the labels into strings in the scheme to train in, and note the way back in `_originals`."""
        originals = {str(label): label for label in set(chain.from_iterable(y))}
        if None in originals.values():
            raise InputError("y holds None; unknown labels make the loss non-convex, so EG has no dual for them")
        self._originals = None if all(type(label) is str for label in originals.values()) else originals
        tags = y if self._originals is None else [list(map(str, labels)) for labels in y]
        if not self.constrained:
            return Tagging(None), tags
        tagging = guess_tagging(tags)
        return tagging, list(map(tagging.explicit().convert, tags))

    def _tagger_for(self, sequences: Sequence[Tokens], labels: list[str], tagging: Tagging) -> Tagger:
        """Make an untrained tagger for vectors, words or attributes, whichever the first token is."""
        sample: Tokens = next((tokens for tokens in sequences if len(tokens)), [{}])
        scores = ChainScores(ends=bool(self.start_end), constrained=bool(self.constrained))
        if getattr(sample, "ndim", 0) == 2 and np.asarray(sample).dtype.kind in "biuf":
            scores.inputs = sample.shape[1]
            return Tagger(labels, tagging, None, scores)
        if isinstance(next(iter(sample)), str):
            tagger = Tagger(labels, tagging, Features({"tokens": templates.built_in("default"), "steps": []}), scores)
            tagger.layout = Layout("columns")
        else:
            tagger = Tagger(labels, tagging, NamedAttributes(), scores)
            tagger.layout = Layout("crfsuite")
        return tagger

    def _trainable(self, tagger: Tagger, matrix: FeatureMatrix, gold: Array) -> Array:
        """Mark the weights that CRFsuite would make under the same settings. The others stay zero."""
        count = len(tagger.labels)
        attributes = tagger.token_attributes
        trainable = np.ones(tagger.shape, np.bool_)
        pointers = matrix.pointers[: len(gold) + 1]
        states = matrix.attributes[: pointers[-1]].astype(np.int64) * count + gold.repeat(np.diff(pointers))
        values = matrix.values[: pointers[-1]] if len(matrix.values) else None
        self._restrict(trainable[:attributes], states, values, self.all_possible_states)
        moves = np.delete(gold[:-1] * count + gold[1:], matrix.items[0, 1:-1] - 1)  # not those between two sequences
        self._restrict(trainable[attributes : attributes + count], moves, None, self.all_possible_transitions)
        return trainable

    def _restrict(self, trainable: Array, pairs: Array, values: Array | None, all_possible: bool | None) -> None:
        """Unmark weights that the data never uses or too rarely. `pairs` are its uses, with their `values`."""
        if all_possible is not None and not all_possible:
            trainable &= np.bincount(pairs, minlength=trainable.size).reshape(trainable.shape) > 0
        if self.min_freq:
            trainable &= np.bincount(pairs, values, trainable.size).reshape(trainable.shape) >= self.min_freq


register_with_eli5(ChainTagger)


def _labels_of_sequence(labels: Labels) -> list[Label]:
    if not isinstance(labels, Iterable):
        raise InputError(
            f"y needs a list of labels for each sequence, got {labels!r:.40}; for one sequence give [X] and [y], and "
            "for independent rows use LinearClassifier"
        )
    return list(labels)


def _ignore(names: Collection[str]) -> None:
    if names:
        warnings.warn(
            f"{', '.join(names)}: no meaning here and ignored; EG runs until the gap is below tol", stacklevel=3
        )
