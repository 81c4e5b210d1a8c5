"""Makes a tagger a hidden Markov model, by relative frequencies."""

import numpy as np

from structeg.arrays import Array
from structeg.linear.matrix import FeatureMatrix
from structeg.models.tagger.model import Tagger

TEMPLATES = "word[0] shape[0]|suffix3[0]"  # a word, and its class


def set_weights(tagger: Tagger, matrix: FeatureMatrix, gold: Array) -> None:
    attributes = tagger.token_attributes
    count = len(tagger.labels)
    words, classes = matrix.attributes[: 2 * len(gold)].reshape(-1, 2).T
    tagger.weights[:attributes] = _emissions(words, classes, gold, attributes, count)
    tagger.weights[attributes:] = _moves(gold, matrix.items[0], count)


def _emissions(words: Array, classes: Array, gold: Array, attributes: int, count: int) -> Array:
    """A tag emits a word's class, and then the word.

    A word's weight is the log of the second step, less that of an unseen word, so that an unseen word is left with its
    class.
    """
    joint = np.zeros((attributes, count))
    np.add.at(joint, (np.concatenate([words, classes]), np.tile(gold, 2)), 1.0)
    tags = np.bincount(gold, minlength=count) + 0.1
    class_of = np.arange(attributes)
    class_of[words] = classes
    is_word = class_of != np.arange(attributes)
    novel = np.zeros_like(joint)  # Witten-Bell: as much mass for unseen words as there are distinct ones.
    np.add.at(novel, class_of[is_word], joint[is_word] > 0)
    smoothed = joint + 0.3 * tags / tags.sum()
    unseen = (novel + 0.1) / (smoothed + novel + 0.1)
    seen = (joint + 0.01 * unseen[class_of]) / (smoothed + novel + 0.1)[class_of]
    return np.log(np.where(is_word[:, None], seen / unseen[class_of], smoothed / tags * unseen))


def _moves(gold: Array, starts: Array, count: int) -> Array:
    """The transitions, then start and end. While they are counted, label K stands for the sentence's edge."""
    moves = np.full((count + 1, count + 1), 0.1)
    np.add.at(moves, (np.insert(gold, starts[:-1], count), np.insert(gold, starts[1:], count)), 1.0)
    moves = np.log(moves / moves.sum(1, keepdims=True))
    return np.vstack([moves[:, :count], moves[:count, count]])
