"""CRFsuite's model files, beside python-crfsuite itself."""

import numpy as np
import pycrfsuite
import pytest

import structeg
from structeg import InputError
from structeg.estimators import ChainTagger
from tests import toys


def sequences(seed):
    random = np.random.default_rng(seed)
    X = [
        [
            {"word": word * (1 + t % 5), "größe": random.random(), "title": word.istitle()}
            for t, word in enumerate(words)
        ]
        for words, _ in toys.pairs()
    ]
    return [tokens[::-1] for tokens in X] if seed else X


TAGS = [tags for _, tags in toys.pairs()]


def peer(path):
    tagger = pycrfsuite.Tagger()
    tagger.open(str(path))
    return tagger


@pytest.fixture
def theirs(tmp_path):
    trainer = pycrfsuite.Trainer(params={"max_iterations": 10}, verbose=False)
    for tokens, tags in zip(sequences(0), TAGS):
        trainer.append(tokens, tags)
    trainer.train(str(tmp_path / "theirs.crfsuite"))
    return tmp_path / "theirs.crfsuite"


def test_its_file_loads_predicts_and_is_inspected(theirs, cli, tmp_path):
    model, tagger, X = structeg.load(theirs), peer(theirs), sequences(1)
    assert model.predict(X) == list(map(tagger.tag, X))
    (marginals,) = model.marginals(X[-1:])
    assert marginals[1] == pytest.approx({label: tagger.marginal(label, 1) for label in tagger.labels()})
    (name, label), weight = max(tagger.info().state_features.items(), key=lambda item: item[1])
    assert f"{weight:8.4f}  {name} -> {label}" in cli("inspect", theirs).out
    cli("export", theirs, tmp_path / "again", "--format", "crfsuite")
    assert peer(tmp_path / "again").info().state_features == tagger.info().state_features


@pytest.mark.parametrize("with_ends", [False, True])
def test_python_crfsuite_opens_an_export(with_ends, cli, tmp_path):
    ours = ChainTagger(start_end=with_ends, constrained=with_ends).fit(sequences(0), TAGS)
    ours.save(tmp_path / "model")
    warnings = cli("export", tmp_path / "model", tmp_path / "out", "--format", "crfsuite").err
    assert ("__BOS__" in warnings) == with_ends
    tagger, X = peer(tmp_path / "out"), [tokens[1:] for tokens in sequences(1)]
    for tokens, marginals, tags in zip(X, ours.predict_marginals(X), ours.predict(X)):
        if with_ends:
            tokens[0]["__BOS__"] = tokens[-1]["__EOS__"] = 1.0
        assert tagger.tag(tokens) == tags
        assert {label: tagger.marginal(label, 0) for label in tagger.labels()} == pytest.approx(marginals[0], abs=1e-5)


def test_an_export_is_refused_with_its_cause(theirs, cli, tmp_path):
    structeg.fit(toys.pairs(), enable_progress_bar=False).save(tmp_path / "words")
    assert "no names" in cli("export", tmp_path / "words", tmp_path / "out", "--format", "crfsuite", status=1).err
    (tmp_path / "notes").write_text("mine")
    assert "is not an earlier export" in cli("export", theirs, tmp_path / "notes", "--format", "crfsuite", status=1).err
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_damaged_file_gives_one_line_or_a_model(theirs):
    whole, random = theirs.read_bytes(), np.random.default_rng(0)
    for size in (4, 20, 60, len(whole) - 1):
        theirs.write_bytes(whole[:size])
        with pytest.raises(InputError, match="is damaged"):
            structeg.load(theirs)
    refused = 0
    for place in [*range(4, 80), *random.integers(80, len(whole), 200)]:
        theirs.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        try:
            structeg.load(theirs).predict(sequences(1)[:1])
        except InputError as error:
            refused += "\n" not in str(error)
    assert refused > 50


def test_eli5_explains_a_tagger():
    tagger = ChainTagger().fit(sequences(0), TAGS)
    import eli5

    explanation = eli5.explain_weights(tagger, top=(1, 0), targets=["B-PER"])
    weights = {name: weight for (name, label), weight in tagger.state_features_.items() if label == "B-PER"}
    assert explanation.targets[0].feature_weights.pos[0].feature == max(weights, key=weights.get)
    assert "B-PER" in eli5.format_as_text(explanation)
