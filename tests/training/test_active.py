"""The active route beside the dense one, which solves the same problem."""

import pickle

import numpy as np
import pytest
import torch

import structeg
from structeg import InputError
from structeg.estimators import ChainTagger
from structeg.models import checkpoints
from tests import toys


def fit(examples, **options):
    return structeg.fit(examples, enable_progress_bar=False, **options)


def many_labels(count=70, sentences=60):
    random = np.random.default_rng(0)
    numbers = [random.integers(count, size=random.integers(1, 9)) for _ in range(sentences)] + [np.arange(count)]
    return [([f"w{n // 2}" for n in own], [f"L{n}" for n in own]) for own in numbers]


@pytest.mark.parametrize("options", [{}, {"l1": 0.01}, {"bioes": True}, {"C": 1.0}], ids=str)
def test_it_certifies_the_dense_routes_optimum(options):
    active, dense = (fit(toys.pairs(), route=route, tol=2e-3, **options).report for route in ("active", "fused"))
    assert active.converged
    assert max(active.dual, dense.dual) <= min(active.primal, dense.primal)


def test_many_labels_take_it_and_the_model_is_the_certified_one(tmp_path, monkeypatch):
    examples = many_labels()
    model = fit(examples, val=examples[:9], run=tmp_path)
    assert checkpoints.read(checkpoints.last_in(tmp_path))["structeg"]["settings"]["route"] == "active"
    monkeypatch.setattr("structeg.models.tagger.chain._SPARSE_SHARE", 1.1)
    tagger, words = structeg.load(tmp_path / "model")._model, [[words] for words, _ in examples]
    weights = tagger.sparse.dense(0, tagger.shape[0])
    sparse = tagger.predict(words), tagger.marginals(words[:3]), tagger.strongest(5), tagger.state().arrays
    tagger.sparse, tagger.weights = None, weights
    dense = tagger.predict(words), tagger.marginals(words[:3]), tagger.strongest(5), tagger.state().arrays
    np.testing.assert_equal(sparse, dense)
    matrix, total = tagger.prepare(words), (weights**2).sum() / 2
    posteriors = (posterior for group in tagger.scored(matrix) for posterior in group.each())
    for (own, tags), posterior in zip(examples, posteriors, strict=True):
        parts = torch.from_numpy(posterior.parts[:, :70])
        chain = structeg.LinearChain(parts[None, : len(own)], parts[len(own) : -2], None, None, *parts[-2:])
        total += 0.1 * chain.loss(torch.tensor([[tagger.labels.index(tag) for tag in tags]]), "hinge").item()
    assert total == pytest.approx(model.report.primal, rel=1e-5)


def test_it_resumes_exactly_retrains_and_follows_a_path(tmp_path):
    examples = many_labels()
    whole = fit(examples, run=tmp_path / "whole")
    fit(examples, run=tmp_path / "run", max_epochs=4)
    assert fit(examples, run=tmp_path / "run", ckpt_path="last").report.primal == whole.report.primal
    again = fit(examples, init_from=str(tmp_path / "whole"), max_epochs=2).report
    assert again.gap < fit(examples, max_epochs=2).report.gap / 2
    assert fit(examples, val=examples, C=[0.03, 0.1]).report.converged


def test_a_dense_runs_checkpoint_stays_dense(tmp_path):
    fit(many_labels(sentences=3), run=tmp_path, max_epochs=1, route="fused")
    assert fit(many_labels(sentences=3), run=tmp_path, max_epochs=2, ckpt_path="last").report.passes == 2


def test_the_estimator_takes_it_with_numeric_attributes():
    X = [[{"word": word, "size": len(word) / 2} for word in words] for words, _ in many_labels(sentences=9)]
    y = [tags for _, tags in many_labels(sentences=9)]
    active, dense = (ChainTagger(0.1, "hinge", min_freq=least).fit(X, y) for least in (None, -1))
    assert dense._tagger.sparse is None is not active._tagger.sparse
    assert max(active.report_.dual, dense.report_.dual) <= min(active.report_.primal, dense.report_.primal)
    assert active.state_features_["word:w0", "L0"] > 0
    assert pickle.loads(pickle.dumps(active)).predict_single(X[0]) == active.predict(X)[0]


def test_what_it_cannot_do_is_refused():
    with pytest.raises(InputError, match="the active route is for"):
        fit(toys.pairs(), route="active", objective="log")
