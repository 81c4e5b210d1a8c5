"""A tagger that takes what sklearn-crfsuite takes."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import asdict
from itertools import chain
from typing import Any, Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from structeg.data.attributes import Named
from structeg.data.design import with_support
from structeg.data.formats.base import Layout
from structeg.data.text import Source
from structeg.errors import InputError, check_positive
from structeg.estimators.solving import solve
from structeg.models import storage
from structeg.models.posterior import Posterior
from structeg.models.tagger import Form, Tagger
from structeg.models.tagger_task import chain_task, label_set
from structeg.models.task import Task
from structeg.optim.eg import EG
from structeg.tags import Tagging

_CRFSUITE_ONLY = """
    algorithm averaging c calibration_candidates calibration_eta calibration_max_trials calibration_rate
    calibration_samples delta epsilon error_sensitive gamma keep_tempfiles linesearch max_linesearch model_filename
    num_memories pa_type period trainer_cls variance verbose
"""


class _Predictions(list[list[Any]]):
    """A list that NumPy takes as one object for each sequence, as `cross_val_predict` needs."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.fromiter(self, object, len(self))


class ChainTagger(BaseEstimator):
    """A linear-chain CRF or structured SVM, trained by EG.

    A sequence is a list with one dict, or one list of strings, for each token; or a dense array [T, D].

    Args:
        C, objective, tol: as for `structeg.optim.EG`.
        c1, c2: CRFsuite's L1 and L2 coefficients. With `c2`, C is 1/(2·c2).
        min_freq: pairs of attribute and label that are rarer than this get no weight.
        max_iterations: the most passes; 1000 if None.
        all_possible_states, all_possible_transitions: if False, only the pairs in the training data have weights.
        start_end: whether to learn scores for the first and the last label.
        constrained: whether to allow only the sequences that the tags' scheme allows.
        random_state: a seed for the order of visits.

    CRFsuite's other settings are accepted, with a warning that they do nothing.

    >>> X, y = [[{"word": "Ada"}, {"word": "sings"}]], [["B-PER", "O"]]
    >>> ChainTagger().fit(X, y).predict_single([{"word": "Ada"}])
    ['B-PER']
    """

    def __init__(
        self,
        C: float = 1.0,
        objective: str = "log",
        tol: float = 1e-4,
        *,
        c1: float | None = None,
        c2: float | None = None,
        min_freq: float | None = None,
        max_iterations: int | None = None,
        all_possible_states: bool | None = True,
        all_possible_transitions: bool | None = True,
        start_end: bool = False,
        constrained: bool = False,
        random_state: int = 0,
        **unused: Any,
    ) -> None:
        self.C, self.objective, self.tol, self.c1, self.c2 = C, objective, tol, c1, c2
        self.min_freq, self.max_iterations, self.random_state = min_freq, max_iterations, random_state
        self.all_possible_states, self.all_possible_transitions = all_possible_states, all_possible_transitions
        self.start_end, self.constrained = start_end, constrained
        if unknown := set(unused) - set(_CRFSUITE_ONLY.split()):
            raise TypeError(f"ChainTagger has no setting {', '.join(sorted(unknown))}")
        _ignore(unused)

    def set_params(self, **params: Any) -> Self:
        _ignore(unused := params.keys() & _CRFSUITE_ONLY.split())
        return super().set_params(**{name: value for name, value in params.items() if name not in unused})

    def fit(self, X: Iterable[Any], y: Iterable[Any], X_dev: Any = None, y_dev: Any = None) -> Self:
        """With `X_dev` and `y_dev`, `dev_score_` is their accuracy."""
        if (X_dev is None) != (y_dev is None):
            raise InputError("give both X_dev and y_dev, or neither")
        C = self._weight_of_losses()
        task = self._task(list(X), list(map(list, y)))
        solver = EG(
            [task.scorer.weight], len(task), C, self.objective, self.tol, l1=(self.c1 or 0) * C, seed=self.random_state
        )
        self.report_ = solve(task, solver, 1000 if self.max_iterations is None else self.max_iterations)
        self._tagger = cast(Tagger, task.model)
        self._tagger.drop_unused()
        self._tagger.training = {"objective": self.objective, "C": C} | asdict(self.report_)
        if X_dev is not None:
            self.dev_score_ = self.score(X_dev, y_dev)
        return self

    def predict(self, X: Iterable[Any]) -> list[list[Any]]:
        found, originals = self._fitted().predict(X), self._originals
        return _Predictions(found if originals is None else [[originals[tag] for tag in tags] for tags in found])

    def predict_single(self, xseq: Any) -> list[Any]:
        return self.predict([xseq])[0]

    def predict_marginals(self, X: Iterable[Any]) -> list[list[dict[Any, float]]]:
        """For each token, the probability of each of `classes_`."""
        return _Predictions(map(self.predict_marginals_single, X))

    def predict_marginals_single(self, xseq: Any) -> list[dict[Any, float]]:
        tagger = self._fitted()
        if not len(tokens := tagger.checked(xseq)):
            return []
        design = tagger.prepare([tokens])
        marginals = Posterior(design, tagger.chains(design), 0, tagger.weights).marginals
        classes = self.classes_
        return [dict(zip(classes, row)) for row in marginals.tolist()]

    def score(self, X: Iterable[Any], y: Iterable[Any]) -> float:
        """The accuracy over tokens."""
        pairs = zip(chain.from_iterable(self.predict(X)), chain.from_iterable(y), strict=True)
        return float(np.mean([found == wanted for found, wanted in pairs]))

    def save(self, folder: Source) -> None:
        """Write a model for `structeg.load`, and for the command line on CRFsuite's files. Labels become strings."""
        storage.write(folder, self._fitted().state())

    @property
    def classes_(self) -> list[Any]:
        """A new list each time, since people remove "O" from it."""
        return [name if self._originals is None else self._originals.get(name, name) for name in self._fitted().labels]

    @property
    def state_features_(self) -> dict[tuple[Any, Any], float]:
        """The weights that are not zero, by (attribute, label). A dense input's attribute is its index."""
        tagger = self._fitted()
        matrix = tagger.weights[-tagger.form.inputs :] if tagger.features is None else tagger.weights[: tagger.sizes[0]]
        rows, columns = matrix.nonzero()
        names = rows.tolist() if tagger.features is None else tagger.attribute_names(rows)
        return dict(zip(zip(names, map(self.classes_.__getitem__, columns.tolist())), matrix[rows, columns].tolist()))

    @property
    def transition_features_(self) -> dict[tuple[Any, Any], float]:
        """The weights that are not zero, by (from, to)."""
        matrix, classes = self._fitted().transitions, self.classes_
        return {(classes[i], classes[j]): float(matrix[i, j]) for i, j in zip(*matrix.nonzero())}

    @property
    def attributes_(self) -> list[Any]:
        return list(dict.fromkeys(name for name, _ in self.state_features_))

    @property
    def num_attributes_(self) -> int:
        return len(self.attributes_)

    def _fitted(self) -> Tagger:
        if not hasattr(self, "report_"):
            raise NotFittedError("this ChainTagger is not fitted yet; call fit first")
        return self._tagger

    def _weight_of_losses(self) -> float:
        if self.c1:
            check_positive("c1", self.c1)
        if self.c2 is None:
            return self.C
        if self.c2 == 0:
            raise InputError("c2 must be above 0, because EG's dual needs an L2 term; try 0.01")
        check_positive("c2", self.c2)
        if self.C != 1.0:
            raise InputError("give C or c2, not both")
        return 1 / (2 * self.c2)

    def _task(self, X: list[Any], y: list[list[Any]]) -> Task:
        if len(X) != len(y):
            raise InputError(f"X has {len(X)} sequences and y has {len(y)}")
        originals = {str(label): label for label in set(chain.from_iterable(y))}
        if None in originals.values():
            raise InputError("y holds None; unknown labels make the loss non-convex, so EG has no dual for them")
        self._originals = None if all(type(label) is str for label in originals.values()) else originals
        tags = y if self._originals is None else [list(map(str, labels)) for labels in y]
        tagging = Tagging.detect(tags) if self.constrained else Tagging(None)
        tags = list(map(tagging.explicit().convert, tags)) if self.constrained else tags
        labels, X = label_set(tags, "y"), [x if hasattr(x, "__len__") else list(x) for x in X]
        sample: Any = next((x for x in X if len(x)), [{}])
        dense = getattr(sample, "ndim", 0) == 2 and np.asarray(sample).dtype.kind in "biuf"
        form = Form(ends=self.start_end, constrained=self.constrained, inputs=sample.shape[1] if dense else 0)
        tagger = Tagger(labels, tagging, None if dense else Named(), form)
        tagger.layout = Layout(None if dense else "crfsuite")
        X = list(map(tagger.checked, X))
        if uneven := [n for n, (tokens, own) in enumerate(zip(X, tags)) if len(tokens) != len(own)]:
            raise InputError(f"sequence {uneven[0]} has {len(X[uneven[0]])} tokens and {len(y[uneven[0]])} labels")
        task = chain_task(tagger, [x for x in X if len(x)], [own for own in tags if own], min_count=1)
        if self.min_freq or False in (self.all_possible_states, self.all_possible_transitions):
            task.scorer.design = with_support(task.scorer.design, self._trainable(task, tagger))
        return task

    def _trainable(self, task: Task, tagger: Tagger) -> Any:
        """Which weights CRFsuite would make: a pair's frequency is the sum of its values."""
        design, gold, (attributes, _), count = (
            task.scorer.design,
            task.scorer.corpus.labels,
            tagger.sizes,
            len(tagger.labels),
        )
        end, trainable = design.pointers[len(gold)], np.ones(tagger.shape, np.bool_)
        states = design.attributes[:end].astype(np.int64) * count + gold.repeat(
            np.diff(design.pointers[: len(gold) + 1])
        )
        moves = np.delete(gold[:-1] * count + gold[1:], design.items[0, 1:-1] - 1)
        for rows, pairs, values, all_possible in (
            (
                trainable[:attributes],
                states,
                design.values[:end] if len(design.values) else None,
                self.all_possible_states,
            ),
            (trainable[attributes : attributes + count], moves, None, self.all_possible_transitions),
        ):
            if all_possible is not None and not all_possible:
                rows &= np.bincount(pairs, minlength=rows.size).reshape(rows.shape) > 0
            if self.min_freq:
                rows &= np.bincount(pairs, values, rows.size).reshape(rows.shape) >= self.min_freq
        return trainable


def _ignore(names: Collection[str]) -> None:
    if names:
        warnings.warn(
            f"{', '.join(names)}: no meaning here and ignored; EG runs until the gap is below tol", stacklevel=3
        )
