"""Linear SVMs and logistic regression."""

from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.estimators.solving import RandomState, solve
from structeg.limits import MOST_LABELS
from structeg.linear.attributes import NamedAttributes
from structeg.linear.matrix import Items
from structeg.models.classifier.build import ClassScorer
from structeg.models.classifier.model import Classifier, class_matrix, classes
from structeg.models.options import ModelOptions, ObjectiveName
from structeg.models.training_set import MatrixSet

Matrix = Any  # whatever scikit-learn takes as X, dense or sparse


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """This is a binary or Crammer-Singer SVM under `hinge`, and logistic regression under `log`.

    Args:
        C, objective, tol, l1: as for `structeg.optim.EG`.
        fit_intercept: adds a constant feature, whose weight is regularised like the others.
        max_iter: the most passes.
        random_state: for the order of visits: a seed, a RandomState or None.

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
        random_state: RandomState = 0,
    ) -> None:
        self.C = C
        self.objective = objective
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.l1 = l1
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on a dense or sparse matrix `X` [N,D]. Afterwards `report_` holds the certificate."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        weights = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        self.classes_, labels = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        if not 2 <= count <= MOST_LABELS:
            raise InputError(f"y must have from 2 to {MOST_LABELS} classes, got {count} class{'es' * (count > 1)}")
        X = sparse.csr_array(X)
        if self.fit_intercept:
            X = sparse.hstack([X, np.ones((X.shape[0], 1))], format="csr")
        rows, weights = _distinct(X, labels, weights)
        training_set = _training_set(X[rows], labels[rows], list(map(str, self.classes_)))
        options = ModelOptions("classifier", self.C, cast(ObjectiveName, self.objective), self.tol, self.l1)
        self.report_ = solve(training_set, options, self.random_state, self.max_iter, weights)
        self.n_iter_ = self.report_.passes
        learned = training_set.model.weights
        self.coef_ = learned[: self.n_features_in_].T.copy()
        self.intercept_ = learned[-1].copy() if self.fit_intercept else np.zeros(len(self.coef_))
        return self

    def decision_function(self, X: Matrix) -> Array:
        """Return the scores [N,K], or for two classes the second one's scores [N]."""
        check_is_fitted(self)
        scores = validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Matrix) -> Array:
        """Return the best of `classes_` for each row."""
        best = self._class_scores(X).argmax(1)
        return self.classes_[best]

    @available_if(lambda self: self.objective != "hinge")
    def predict_proba(self, X: Matrix) -> Array:
        """Return the probabilities [N,K] of `classes_`."""
        return special.softmax(self._class_scores(X), axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _class_scores(self, X: Matrix) -> Array:
        scores = self.decision_function(X)
        return np.stack([np.zeros_like(scores), scores], 1) if scores.ndim == 1 else scores


def _training_set(X: sparse.csr_array, labels: Array, names: list[str]) -> MatrixSet:
    model = Classifier(names, NamedAttributes())
    model.weights = np.zeros((X.shape[1], model.shape[1]))
    items = Items(np.diff(X.indptr), X.indices.astype(np.int32), None if (X.data == 1).all() else X.data)
    return MatrixSet(model, ClassScorer(class_matrix(items, len(names)), classes(labels, len(names)), model.weights))


def _distinct(X: sparse.csr_array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Choose one row for each distinct example, and give it the total weight of its copies.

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
