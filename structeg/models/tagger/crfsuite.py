"""Converts between a tagger of named attributes and a CRFsuite model."""

import json
import logging

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.crfsuite import FEATURE, STATE, TRANSITION, CRFsuiteModel
from structeg.io.layout import Layout
from structeg.io.state import ModelState
from structeg.linear.attributes import NamedAttributes
from structeg.linear.names import Names
from structeg.linear.sparse import SparseWeights
from structeg.models.base import Model
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.text.tags import Tagging, tagging_of_names

_ENDS = "__BOS__", "__EOS__"  # the attributes by which CRFsuite's own tools mark a sequence's first and last token
_ILLEGAL = -1e6  # CRFsuite has no constraints.


def state_of(model: CRFsuiteModel) -> ModelState:
    """Return the state of a tagger that predicts as this CRFsuite model does, and so has no constraints."""
    tagging = tagging_of_names(model.labels)
    if tagging.explicit().scheme != tagging.scheme:
        tagging = Tagging(None)
    scores = ChainScores(ends=False, constrained=False)
    tagger = Tagger(model.labels, tagging, NamedAttributes(Names.of(model.attributes)), scores)
    tagger.layout = Layout("crfsuite")
    tagger.training = {"solver": "CRFsuite"}
    features = model.features
    rows = features["source"].astype(np.int64) + np.where(features["kind"] == STATE, 0, len(model.attributes))
    places, numbers = np.unique(rows * len(model.labels) + features["label"], return_inverse=True)
    tagger.sparse = SparseWeights(tagger.shape, places, np.bincount(numbers, features["weight"], len(places)))
    state = tagger.state(np.float64)
    return ModelState(json.loads(json.dumps(state.settings)), state.arrays)


def as_crfsuite(model: Model) -> CRFsuiteModel:
    """Return a CRFsuite model that predicts as this tagger does, or say why there can be none."""
    if obstacle := _obstacle(model):
        raise InputError(f"this model cannot be written as crfsuite, since {obstacle}")
    assert isinstance(model, Tagger)
    count = len(model.labels)
    attributes = model.attribute_names(np.arange(model.token_attributes))
    moves = model.legal_moves().clip(min=_ILLEGAL)
    sources, targets = moves[:count].nonzero()
    groups = [
        _features(STATE, *model.nonzero(slice(len(attributes)))),
        _features(TRANSITION, sources, targets, moves[sources, targets]),
    ]
    for name, scores in zip(_ENDS, moves[count:]):
        if not scores.any():
            continue
        if name not in attributes:
            message = (
                "CRFsuite has no start or end scores; to get the same predictions, give the %s token the attribute %s"
            )
            logging.getLogger("structeg").warning(message, "first" if name == _ENDS[0] else "last", name)
            attributes.append(name)
        groups.append(_features(STATE, np.full(count, attributes.index(name)), np.arange(count), scores))
    return CRFsuiteModel(model.labels, attributes, np.concatenate(groups))


def _features(kind: int, sources: Array, labels: Array, weights: Array) -> Array:
    features = np.empty(len(weights), FEATURE)
    features["kind"] = kind
    features["source"] = sources
    features["label"] = labels
    features["weight"] = weights
    return features


def _obstacle(model: Model) -> str | None:
    if not isinstance(model, Tagger):
        return f"its task is {model.kind}, and only a tagger can be"
    if not isinstance(model.features, NamedAttributes):
        return "its features have no names that you could give to CRFsuite; train on an attribute file or on dicts"
    if model.scores.bioes or model.state_tagging.scheme != model.tagging.scheme:
        return f"it decodes in {model.state_tagging.scheme} and converts its tags; train with --data.scheme none"
    return None
