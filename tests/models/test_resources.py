"""Lexicons, word vectors, numeric columns, documents and BIOES. Each alone must decide some unseen word's tag."""

import numpy as np
import pytest

import structeg
from structeg.lightning import TaggingDataModule
from structeg.text.numbering import Encoded
from tests import toys

QUIET = {"enable_progress_bar": False}
PLACES = ["aa bb", "cc", "dd ee", "ff"]
OTHERS = ["gg hh", "ii", "jj kk", "ll"]


def examples():
    named = [(name.split(), ["B-LOC", "I-LOC"][: len(name.split())]) for name in PLACES]
    return named + [(name.split(), ["O"] * len(name.split())) for name in OTHERS]


def reopened(model, folder):
    model.save(folder / "model")
    for file in folder.glob("*.txt"):
        file.unlink()
    return structeg.load(folder / "model")


def test_a_lexicon_is_saved_in_the_model(tmp_path):
    (tmp_path / "places.txt").write_text("\n".join([*PLACES, "MM NN\t12"]))
    model = reopened(structeg.fit(examples(), lexicons=[str(tmp_path / "places.txt")], **QUIET), tmp_path)
    assert model.predict([["mm", "nn"], ["mm", "oo"]]) == [["B-LOC", "I-LOC"], ["O", "O"]]


@pytest.mark.parametrize("header", ["", "14 2\n"])
def test_word_vectors_are_saved_in_the_model(header, tmp_path):
    rows = [f"{word} 1 0.1" for word in [*" ".join(PLACES).split(), "mm"]]
    rows += [f"{word} -1 0.1" for word in [*" ".join(OTHERS).split(), "oo"]]
    (path := tmp_path / "vectors.txt").write_text(header + "\n".join([*rows, "pp 1"]))
    with pytest.raises(structeg.InputError, match=r"vectors.txt:1[56]: expected a word and 2 numbers"):
        structeg.fit(examples(), word_vectors=str(path), **QUIET)
    path.write_text(header + "\n".join(rows))
    model = reopened(structeg.fit(examples(), word_vectors=str(path), **QUIET), tmp_path)
    assert model.predict([["mm"], ["oo"]]) == [["B-LOC"], ["O"]]


def test_a_numeric_column(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text("".join(f"x {n}.5 {'high' if n > 9 else 'low'}\n\n" for n in range(20)))
    structeg.fit(path, feature_columns=[2], **QUIET)
    assert "numeric_columns" in caplog.text
    model = reopened(structeg.fit(path, numeric_columns=[2], **QUIET), tmp_path)
    assert model.predict([[("x", "17.25")], [("x", -3)]]) == [["high"], ["low"]]
    with pytest.raises(structeg.InputError, match="numeric column"):
        model.predict([[("x", "many")]])


def test_a_document_says_what_a_word_is(tmp_path):
    names = [first + second for first in "BCDFGH" for second in ("an", "el", "or", "us")]
    cues = [("Mr", "B-PER"), ("near", "B-LOC")] * 12
    text = "".join(f"-DOCSTART- O\n\n{c} O\n{n} {t}\n\n{n} {t}\nwon O\n\n" for n, (c, t) in zip(names, cues))
    (tmp_path / "a.txt").write_text(text)
    model = reopened(structeg.fit(tmp_path / "a.txt", **QUIET), tmp_path)
    for cue, tag in cues[:2]:
        assert model.predict([[cue, "Zim"], ["Zim", "won"]], document=True)[1] == [tag, "O"]
        assert model.entities([f"{cue} Zim\n\nZim won"])[0][-1].label == tag[2:]


def test_bioes_stays_inside(tmp_path):
    pairs = toys.pairs()
    model = reopened(structeg.fit(pairs, objective="log", C=10, bioes=True, **QUIET), tmp_path)
    assert model.evaluate(pairs)["accuracy"] == 1
    words = pairs[0][0][:3]
    every = model.nbest([words], 1000)[0]
    assert len({tuple(tags) for tags, _ in every}) == len(every)
    for t, marginals in enumerate(model.marginals([words])[0]):
        assert marginals == pytest.approx({k: sum(p for tags, p in every if tags[t] == k) for k in model.labels})


def test_a_words_vector_comes_from_the_encoders_table_and_the_encoder_never_runs(encoder, monkeypatch):
    from transformers import AutoModel, AutoTokenizer, BertModel

    monkeypatch.setattr(BertModel, "forward", None)
    table = AutoModel.from_pretrained(encoder).get_input_embeddings().weight.detach().numpy()
    words = ["the", "Zebra", "near", "ox", "[SEP]x"]
    pieces = AutoTokenizer.from_pretrained(encoder)(words, add_special_tokens=False, split_special_tokens=True)
    means = np.array([(table - table.mean(0))[own].mean(0) for own in pieces["input_ids"]])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    vectors = structeg.fit(examples(), word_vectors=encoder, **QUIET)._model.resources.vectors
    found = vectors.vectors(words)
    np.testing.assert_allclose(found @ found.T / 16, means @ means.T, atol=0.02)  # The table is rotated and rounded.
    assert np.isfinite(vectors.vectors(["", "\u200b", "\ud800", "x" * 10_000])).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"task": "nested"}, marks=pytest.mark.slow),
        {"edge_features": True},
        {"encoder": True, "missed": 0.1},
    ],
)
def test_a_saved_model_with_a_table_scores_as_training_did(encoder, options, tmp_path):
    options = options | {"encoder": encoder} if "encoder" in options else options
    model = reopened(structeg.fit(toys.pairs(), word_vectors=encoder, **options, **QUIET), tmp_path)
    sentences = [words for words, _ in toys.pairs(8, 1)] + [["zebra"], []]
    texts = [" ".join(words) for words in sentences]
    folded = [[entity.confidence for entity in own] for own in model.entities([*sentences, *texts])]
    assert (getattr(model._model, "_folded", None) is not None) == (options.keys() <= {"edge_features"})
    model._model._folded = None
    for own, entities in zip(folded, model.entities([*sentences, *texts])):
        assert own == pytest.approx([entity.confidence for entity in entities], abs=1e-5)
    assert model.evaluate(toys.pairs())["f1"] > 0.9


def test_a_tokens_inputs_hold_its_neighbours_and_never_another_sentences(encoder):
    vectors = structeg.fit(examples(), word_vectors=encoder, **QUIET)._model.resources.vectors
    a, b, c = vectors.vectors(["the", "ox", "near"])
    nothing, mean = 0 * a, 1.5 * (a + b) / 2
    wanted = [[a, nothing, 0.6 * b, mean], [b, 0.6 * a, nothing, mean], [c, nothing, nothing, 1.5 * c]]
    found = vectors.inputs(Encoded.of(["the", "ox", "near"]), np.array([2, 0, 1]))
    np.testing.assert_allclose(found, np.reshape(wanted, (3, -1)), atol=1e-6)


@pytest.mark.parametrize("kind", ["dependency", "parser", "wcfg"])
def test_a_parsers_tagger_reads_the_table(encoder, kind, tmp_path):
    train = toys.write(kind, tmp_path)
    model = structeg.fit(train, config=kind, word_vectors=encoder, **QUIET)
    model.save(tmp_path / "model")
    opened = structeg.load(tmp_path / "model")
    assert np.abs(opened._model.tagger.weights[-64:]).max() > 0
    assert opened.evaluate(train)["las" if kind == "dependency" else "f1"] > 0.8


def test_a_data_module_has_a_table_by_word_and_fit_names_the_option(encoder, capsys):
    data = TaggingDataModule(examples() * 2, word_vectors=encoder)
    assert data.vectors.shape == (data.num_words, 16)
    assert data.vectors[data.model.vocabulary.numbers(["near", "aa"])].norm(dim=1).tolist() == pytest.approx([4, 4])
    for options, hints in ({}, True), ({"word_vectors": encoder}, False):
        structeg.fit(examples(), **options)
        assert ("word_vectors" in capsys.readouterr().err) == hints
    with pytest.raises(structeg.InputError, match=r"glove\.txt: No such file"):
        structeg.fit(examples(), word_vectors="glove.txt", **QUIET)
