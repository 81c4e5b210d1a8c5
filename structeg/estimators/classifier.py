"""Linear SVMs and logistic regression."""

from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from structeg.data.attributes import Named
from structeg.data.design import Items
from structeg.errors import InputError
from structeg.estimators.solving import solve
from structeg.kernels.cpu.jit import Array
from structeg.limits import MOST_LABELS
from structeg.models.classifier import Classifier, class_design, classes
from structeg.models.task import Task
from structeg.nn.scorers import ClassScorer
from structeg.optim.eg import EG


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """With `hinge` a binary or Crammer-Singer SVM, and with `log` logistic regression. X is dense or sparse.

    Args:
        C, objective, tol, l1: as for `structeg.optim.EG`.
        fit_intercept: adds a constant feature, whose weight is regularised like the others.
        max_iter: the most passes.
        random_state: a seed for the order of visits.

    >>> LinearClassifier().fit([[1.0, 0.0], [0.0, 1.0]], ["a", "b"]).predict([[0.0, 2.0]]).tolist()
    ['b']
    """

    def __init__(
        self,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        fit_intercept: bool = False,
        *,
        l1: float = 0.0,
        max_iter: int = 1000,
        random_state: int | None = 0,
    ) -> None:
        self.C, self.objective, self.tol, self.fit_intercept = C, objective, tol, fit_intercept
        self.l1, self.max_iter, self.random_state = l1, max_iter, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        weights = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if not 2 <= (count := len(self.classes_)) <= MOST_LABELS:
            raise InputError(f"y must have from 2 to {MOST_LABELS} classes, got {count} class{'es' * (count > 1)}")
        X = sparse.csr_array(X)
        X = sparse.hstack([X, np.ones((X.shape[0], 1))], format="csr") if self.fit_intercept else X
        rows, weights = _distinct(X, labels, weights)
        X, model = X[rows], Classifier(list(map(str, self.classes_)), Named())
        items = Items(np.diff(X.indptr), X.indices.astype(np.int32), None if (X.data == 1).all() else X.data)
        task = Task(model, ClassScorer(class_design(items, count), classes(labels[rows], count), X.shape[1]), ())
        solver = EG(
            [task.scorer.weight], len(task), self.C, self.objective, self.tol, l1=self.l1, seed=self.random_state
        )
        solver._note(np.arange(len(task)), weights)
        self.report_ = solve(task, solver, self.max_iter)
        self.coef_, self.n_iter_ = model.weights[: self.n_features_in_].T.copy(), self.report_.passes
        self.intercept_ = model.weights[-1].copy() if self.fit_intercept else np.zeros(len(self.coef_))
        return self

    def decision_function(self, X: Any) -> Array:
        """The scores [n, classes]; for two classes [n], those of the second."""
        check_is_fitted(self)
        scores = validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Array:
        best = self._class_scores(X).argmax(1)
        return self.classes_[best]

    @available_if(lambda self: self.objective != "hinge")
    def predict_proba(self, X: Any) -> Array:
        return special.softmax(self._class_scores(X), axis=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _class_scores(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return np.stack([np.zeros_like(scores), scores], 1) if scores.ndim == 1 else scores


def _distinct(X: Any, labels: Array, weights: Array) -> tuple[Array, Array]:
    """One row for each distinct example, with its copies' total weight.

    The order follows from the contents, so a weight of 2 gives exactly what listing the example twice gives.
    """
    if not weights.any():
        raise InputError("sample_weight must not be all zero")
    mixed = X.data.view(np.uint64) + (X.indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0xD6E8FEB86659FD93)
    digests = np.diff(np.concatenate([np.zeros(1, np.uint64), mixed.cumsum()])[X.indptr]) + labels.astype(np.uint64)
    _, rows, groups = np.unique(digests, return_index=True, return_inverse=True)
    totals = np.bincount(groups, weights)
    return rows[totals > 0], totals[totals > 0]
