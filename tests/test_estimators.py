import pickle

import numpy as np
import pycrfsuite
import pytest
import sklearn_crfsuite
from sklearn.base import clone
from sklearn.datasets import load_svmlight_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import structeg
from structeg import InputError
from structeg.estimators import ChainTagger, LinearClassifier
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from tests import toys


def features(words):
    return [
        {"bias": 1.0, "word": word.lower(), "title": word.istitle(), "size": len(word) / 10}
        | {"near": {"left": words[t - 1] if t else "", "parts": [word[:2], word[-2:] + "$"]}}
        for t, word in enumerate(words)
    ]


@pytest.fixture(scope="module")
def corpus():
    sentences = DataReader().training(KINDS["tagger"], "sample:train")[0][:120]
    return [features(s.inputs[0]) for s in sentences], [s.labels for s in sentences]


@pytest.mark.parametrize(
    "settings",
    [{}, {"c1": 0.1}, {"all_possible_states": False, "all_possible_transitions": False}, {"min_freq": 2}],
    ids=str,
)
def test_the_optimum_weights_and_marginals_are_crfsuites(corpus, settings):
    settings = {"c2": 0.2, "all_possible_states": True, "all_possible_transitions": True} | settings
    ours = ChainTagger(tol=1e-9, **settings).fit(*corpus)
    theirs = sklearn_crfsuite.CRF(epsilon=1e-9, delta=1e-10, max_iterations=2000, **settings).fit(*corpus)
    assert ours.report_.primal * 0.4 == pytest.approx(theirs.training_log_.last_iteration["loss"], rel=1e-5)
    for mine, other in (
        (ours.state_features_, theirs.state_features_),
        (ours.transition_features_, theirs.transition_features_),
    ):
        assert max(abs(mine.get(key, 0) - other.get(key, 0)) for key in mine | other) < 5e-3
    unseen = features(["Zed", "moved", "to", "Leeds"])
    assert ours.predict_single(unseen) == theirs.predict_single(unseen)
    assert ours.predict_marginals([unseen])[0][3] == pytest.approx(theirs.predict_marginals_single(unseen)[3], abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"start_end": True, "constrained": True}], ids=str)
def test_one_sentence_at_a_time_equals_all_at_once(corpus, settings):
    tagger, random = ChainTagger(C=0.01, **settings).fit(*corpus), np.random.default_rng(0)
    tagger._tagger.weights *= random.normal(size=tagger._tagger.shape)
    X = [*corpus[0], [], [{}], features(["Zed", "?"])]
    assert list(map(tagger.predict_single, X)) == tagger.predict(X)


def test_crfsuites_optimum_on_conll2003(data, tmp_path):
    sentences = DataReader().training(KINDS["tagger"], str(data / "conll2003/train.txt"))[0][:400]
    X, y = [[[f"w={w}", f"s={w[-2:]}"] for w in s.inputs[0]] for s in sentences], [s.labels for s in sentences]
    trainer = pycrfsuite.Trainer(
        params={"c2": 0.5, "feature.possible_states": 1, "feature.possible_transitions": 1}, verbose=False
    )
    for pair in zip(X, y):
        trainer.append(*pair)
    trainer.train(str(tmp_path / "model"))
    assert ChainTagger(tol=1e-7).fit(X, y).report_.primal == pytest.approx(
        trainer.logparser.last_iteration["loss"], rel=1e-5
    )


def test_it_pickles_clones_searches_and_saves(corpus, tmp_path):
    search = GridSearchCV(ChainTagger(c1=0.1, tol=1e-2), {"c2": [0.1, 1e4]}, cv=2).fit(*corpus)
    model = search.best_estimator_
    assert search.best_params_ == {"c2": 0.1}
    assert clone(model).get_params() == model.get_params()
    model.save(tmp_path)
    assert (
        pickle.loads(pickle.dumps(model)).predict(corpus[0])
        == structeg.load(tmp_path).predict(corpus[0])
        == model.predict(corpus[0])
    )


@pytest.mark.parametrize("c1", [1.0, 1e6])
def test_attributes_without_weight_are_dropped_and_change_nothing(corpus, c1, tmp_path):
    model = ChainTagger(c1=c1).fit(*corpus, *corpus)
    model.save(tmp_path)
    assert len(model._tagger.features) == model.num_attributes_ < 200
    assert structeg.load(tmp_path).predict(corpus[0]) == model.predict(corpus[0])
    assert model.dev_score_ == pytest.approx(np.mean(np.concatenate(model.predict(corpus[0])) == np.hstack(corpus[1])))


def test_habits_of_sklearn_crfsuites_users(corpus):
    with pytest.warns(UserWarning, match="algorithm: no meaning here"):
        model = ChainTagger().set_params(algorithm="lbfgs", tol=1e-2)
    assert list(map(len, cross_val_predict(model, *corpus, cv=2))) == list(map(len, corpus[1]))
    model.fit([[{"w": "Ada"}, {"w": "sings"}]], [["B-PER", "O"]]).classes_.remove("O")
    assert model.classes_ == ["O", "B-PER"]
    assert model.predict_marginals([[{b"w": b"Ada"}], [[b"w:Ada"]]]) == model.predict_marginals([[{"w": "Ada"}]]) * 2


def test_dense_sequences_numeric_labels_and_empty_sequences():
    y = [[0, 1, 2], [], [2, 2]]
    X = [np.eye(3)[labels] for labels in y]
    assert ChainTagger(C=10).fit(X, y).predict(X) == y
    assert ChainTagger().fit([[], [["a"]]], [[], ["A"]]).predict([[], [["b"]]]) == [[], ["A"]]


def test_dense_vectors_give_the_optimum_of_the_same_values_by_name():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(10, 5, 19)).astype(np.float32), random.integers(3, size=(10, 5))
    named = [[dict(enumerate(token.tolist())) for token in tokens] for tokens in X]
    dense, sparse = (ChainTagger(tol=1e-8, c1=0.2).fit(inputs, y).report_.primal for inputs in (X, named))
    assert dense == pytest.approx(sparse, rel=1e-7)


def test_settings_and_input_that_cannot_serve_say_so(corpus):
    with pytest.warns(UserWarning, match="algorithm: no meaning here"):
        ChainTagger(algorithm="lbfgs")
    with pytest.warns(ConvergenceWarning, match="gap"):
        ChainTagger(max_iterations=1).fit(*corpus)
    for model, X, y, message in [
        (ChainTagger(c2=0), *corpus, "c2 must be above 0"),
        (ChainTagger(), [[{"a": 1}]], [["A", "B"]], "sequence 0 has 1 tokens and 2 labels"),
        (ChainTagger(), [[{"a": 1}, "word"]], [["A", "A"]], "dict or a list of strings"),
        (ChainTagger(), [[{"a": np.nan}]], [["A"]], "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            model.fit(X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([LinearClassifier(), LinearClassifier(objective="log", fit_intercept=True)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["heart_scale", "dna.scale"])
@pytest.mark.parametrize("objective", ["hinge", "log"])
def test_the_primal_is_scikit_learns(data, name, objective):
    X, y = load_svmlight_file(str(data / "libsvm" / name))
    X, (classes, y) = X.toarray(), np.unique(y, return_inverse=True)
    peer = LogisticRegression(C=0.1, fit_intercept=False, tol=1e-10, max_iter=10**4)
    if objective == "hinge":  # With a vector for each of two classes, the problem is that of 2C.
        peer = LinearSVC(
            C=0.1 if len(classes) > 2 else 0.05,
            multi_class="crammer_singer",
            fit_intercept=False,
            tol=1e-7,
            max_iter=10**6,
        )
    ours = LinearClassifier(0.1, objective, 2e-5).fit(X, y)

    def primal(weights):
        scores = X @ (np.vstack([0 * weights, weights]) if len(classes) == 2 else weights).T
        margins = scores - scores[np.arange(len(y)), y, None]
        losses = (
            (margins + 1 - np.eye(len(classes))[y]).max(1) if objective == "hinge" else np.log(np.exp(margins).sum(1))
        )
        return (weights**2).sum() / 2 + 0.1 * losses.sum()

    assert ours.report_.primal == pytest.approx(primal(ours.coef_))
    assert ours.report_.primal == pytest.approx(primal(peer.fit(X, y).coef_), rel=1e-4)


def test_words_get_the_built_in_features():
    X, y = zip(*toys.pairs())
    search = GridSearchCV(ChainTagger(), {"C": [1e-6, 1.0]}, cv=2).fit(X, y)
    assert search.best_params_ == {"C": 1.0}
    assert pickle.loads(pickle.dumps(search.best_estimator_)).predict([["Mei", "saw"]]) == [["B-PER", "O"]]
    same = ChainTagger(start_end=True, constrained=True).fit(X, y)
    assert same.report_ == structeg.fit(zip(X, y), objective="log", C=1).report


@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-2), ("log", 1e-3)])
def test_the_default_tol_follows_the_objective(objective, tol, corpus):
    default, explicit = (ChainTagger(0.1, objective, given).fit(*corpus).report_ for given in (None, tol))
    assert default == explicit


@pytest.mark.parametrize("estimator", [ChainTagger, LinearClassifier])
def test_any_random_state(estimator):
    X, y = tuple(zip(*toys.pairs())) if estimator is ChainTagger else (np.eye(30) + 1, np.arange(30) % 3)
    states = None, np.random, np.int64(3), np.random.RandomState(1), np.random.RandomState(1)
    reports = [estimator(random_state=state).fit(X, y).report_ for state in states]
    assert all(report.converged for report in reports)
    assert reports[2] != reports[3] == reports[4]
