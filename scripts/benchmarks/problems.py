"""Classification problems whose features are far from standardised."""

from typing import NamedTuple

import numpy as np
from sklearn import datasets

from structeg.arrays import Array


class Problem(NamedTuple):
    X: Array
    y: Array
    C: float


def raw() -> dict[str, Problem]:
    loaders = {"wine": datasets.load_wine, "breast cancer": datasets.load_breast_cancer, "digits": datasets.load_digits}
    return {name: Problem(*load(return_X_y=True), C=1.0) for name, load in loaders.items()}


def gaussian(seed: int = 0) -> dict[str, Problem]:
    """400 examples in 20 dimensions and 4 classes."""
    random = np.random.default_rng(seed)
    means = 0.6 * random.normal(size=(4, 20))
    noise = random.normal(size=(400, 20))
    y = random.integers(4, size=400)
    X = means[y] + noise
    lopsided = np.where(random.random(400) < 0.92, 0, y)
    wrong = np.where(random.random(400) < 0.3, (y + random.integers(1, 4, size=400)) % 4, y)
    variants = {
        "plain": (X, y),
        "features + 10": (X + 10, y),
        "two features × 100": (X * np.where(np.arange(20) < 2, 100, 1), y),
        "a shared factor": (X + 10 * random.normal(size=(400, 1)) * random.normal(size=20), y),
        "94% in one class": (means[lopsided] + noise, lopsided),
        "30% wrong labels": (X, wrong),
    }
    return {f"{name}, C = {C}": Problem(*data, C) for name, data in variants.items() for C in (1, 100)}


def indicators(seed: int = 0) -> Problem:
    """Bags of 12 words from 1,000, in 4 classes. Each class has words that it favours."""
    random = np.random.default_rng(seed)
    y = random.integers(4, size=600)
    chances = np.exp(random.normal(size=(4, 1000))) / np.arange(1, 1001)
    X = np.array([random.multinomial(12, chances[label] / chances[label].sum()) for label in y])
    return Problem(X.astype(np.float64), y, 1.0)


def with_timestamp(seed: int = 0) -> Problem:
    X, y, C = indicators(seed)
    seconds = 1e9 + 3e7 * np.random.default_rng(seed).random((len(y), 1))
    return Problem(np.hstack([X > 0, seconds]), y, C)


def wide(seed: int = 0) -> Problem:
    """2,000 examples in 300 dimensions and 5 classes, far from the origin."""
    random = np.random.default_rng(seed)
    y = random.integers(5, size=2000)
    return Problem(0.1 * random.normal(size=(5, 300))[y] + random.normal(size=(2000, 300)) + 10, y, 0.1)


def signal(scaled: bool, seed: int = 0) -> Problem:
    """20,000 steps in 30 dimensions, whose label is one of 5 and lasts for 10 to 60 steps.

    Unless it is `scaled`, the sizes of its channels range from 0.01 to 100.
    """
    random = np.random.default_rng(seed)
    y = np.repeat(random.integers(5, size=2000), random.integers(10, 60, 2000))[:20_000]
    X = 0.16 * random.normal(size=(5, 30))[y] + random.normal(size=(20_000, 30))
    return Problem(X if scaled else X * np.logspace(-2, 2, 30), y, 1.0)
