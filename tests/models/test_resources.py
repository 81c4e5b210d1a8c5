"""Lexicons, word vectors, numeric columns, documents and BIOES. Each alone must decide some unseen word's tag."""

import pytest

import structeg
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
