"""Estimators in scikit-learn's style."""

from structeg.estimators.classifier import LinearClassifier
from structeg.estimators.tagger import ChainTagger

__all__ = ["ChainTagger", "LinearClassifier"]
