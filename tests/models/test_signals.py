"""Sequences of numeric vectors."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, f1_score

import structeg
from structeg.errors import InputError

train = partial(structeg.fit, enable_progress_bar=False)
STAGES = np.array(["Deep", "Light", "Wake"])


def night(seed, steps=300):
    """Two stages differ in their pulse, and the third in how much the motion varies."""
    random = np.random.default_rng(seed)
    states = random.integers(3, size=steps // 20).repeat(20)
    signal = np.column_stack([60 + 4 * (states == 1), np.zeros(steps)]) + random.normal(size=(steps, 2))
    signal[:, 1] *= np.where(states == 2, 5, 1)
    return signal, STAGES[states].tolist()


NIGHTS = [night(seed) for seed in range(4)]
NEW, GOLD = night(9)


def frame(nights=NIGHTS):
    parts = [
        pd.DataFrame({"night": n, "time": range(len(y)), "pulse": x[:, 0], "motion": x[:, 1], "stage": y})
        for n, (x, y) in enumerate(nights)
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def model():
    return train(NIGHTS)


def test_scores_are_those_of_scikit_learn(model, tmp_path):
    (predicted,) = model.predict([NEW])
    scores = model.evaluate([(NEW, GOLD)], confusion=True, html=tmp_path / "page.html")
    assert scores["accuracy"] == np.mean(np.array(predicted) == GOLD) > 0.9
    assert scores["macro_f1"] == pytest.approx(f1_score(GOLD, predicted, average="macro"))
    matrix = confusion_matrix(GOLD, predicted).tolist()
    assert [list(row.values()) for row in scores["confusion_matrix"].values()] == matrix
    assert "".join(f"<td>{count}</td>" for count in matrix[0]) in (tmp_path / "page.html").read_text()


def test_decoding_finds_the_best_sequence(model):
    long = np.concatenate([night(seed)[0] for seed in range(10, 25)])
    sequences = [long, NEW[:1], NEW[:0]]
    assert model.predict(sequences) == [ranked[0][0] for ranked in model.nbest(sequences, 1)]
    assert len(model.nbest([NEW[:3]], 100)[0]) == len(list(itertools.product(STAGES, repeat=3)))
    assert model.predict([NEW[:2]], known=[["Wake", "?"]])[0][0] == "Wake"


def test_entities_are_runs_with_the_probability_of_their_edges(model):
    steps = NEW[17:23]

    def runs(labels):
        edges = [0, *(t for t in range(1, len(labels)) if labels[t] != labels[t - 1]), len(labels)]
        return [(begin, end, labels[begin]) for begin, end in itertools.pairwise(edges)]

    (ranked,) = model.nbest([steps], 3 ** len(steps))
    (entities,) = model.entities([steps])
    assert [(entity.start, entity.end, entity.label) for entity in entities] == runs(ranked[0][0])
    assert 1 < len(entities) < len(steps)
    for entity, run in zip(entities, runs(ranked[0][0])):
        assert entity.confidence == pytest.approx(sum(p for labels, p in ranked if run in runs(labels)))


@pytest.mark.parametrize(("factor", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_the_scale_of_features_changes_nothing(model, factor, offset):
    scaled = train([(x * factor + offset, y) for x, y in NIGHTS])
    assert scaled.report.primal == pytest.approx(model.report.primal, rel=0.01)
    assert np.mean(np.array(scaled.predict([NEW * factor + offset])) == model.predict([NEW])) > 0.99


@pytest.mark.parametrize("form", ["frame", "csv", "excel", "npz", "stacked", "named"])
def test_every_form_gives_the_same_model(model, form, cli, tmp_path):
    data = path = tmp_path / ("a.csv" if form in ("frame", "csv", "excel") else "a.npz")
    signals, stages = map(np.array, zip(*NIGHTS))
    options = {}
    if form in ("frame", "csv", "excel"):
        frame().to_csv(path, **({"sep": ";", "decimal": ",", "index": False} if form == "excel" else {}))
        data = frame() if form == "frame" else path
    elif form == "named":
        np.savez(path, **{name: np.array(column.tolist()) for name, column in frame().items()})
        options = {"sentence_column": "night", "feature_columns": ["pulse", "motion"]}
    else:
        flat = {"X": np.concatenate(signals), "y": stages.ravel(), "lengths": [300] * 4}
        np.savez(path, **({"X": signals, "y": stages} if form == "stacked" else flat))
    own = train(data, **options)
    assert own.report.primal == pytest.approx(model.report.primal)
    own.save(tmp_path / "model")
    out = cli("label", tmp_path / "model", path, "--confidence").out.replace(";", ",").splitlines()
    assert [line.split(",")[-2] for line in out] == ["predicted", *np.ravel(model.predict(signals))]
    assert own.evaluate(path)["accuracy"] == model.evaluate(NIGHTS)["accuracy"]


def test_a_frame_is_read_by_its_names():
    model = train(frame().assign(note=["a", "b"] * 600).iloc[:, ::-1])
    assert model.predict(frame()[["motion", "night", "pulse"]]) == model.predict([x[:, ::-1] for x, _ in NIGHTS])
    assert model.predict([pd.DataFrame(NEW, columns=["pulse", "motion"])]) == model.predict([NEW[:, ::-1]])


def test_a_long_sequence_with_numbered_labels():
    signal, stages = night(0, 45_000)
    states = np.searchsorted(STAGES, stages)
    model = train([(signal, states)])
    assert model.report.converged
    assert np.mean(model.predict([signal])[0] == states) > 0.95
    confidences = np.array([list(step.values()) for step in model.marginals([signal])[0]])
    assert confidences.max(1).mean() == pytest.approx(np.mean(confidences.argmax(1) == states), abs=0.02)


def test_missing_values(model, tmp_path):
    gappy = frame()
    gappy.loc[gappy.stage == "Deep", "motion"] = np.nan
    gappy.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(
        InputError, match=rf"a.csv:{gappy.motion.isna().argmax() + 2}: the column 'motion' is NaN.*allow_nan"
    ):
        train(path)
    assert train(path, allow_nan=True).evaluate(gappy)["types"]["Deep"]["f1"] > 0.99
    with pytest.raises(InputError, match=r"example 2 .*at \[1, 0\] is infinite"):
        model.predict([NEW, [[0, 0], [np.inf, 0]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict([np.zeros((4, 3))]), r"shape \[T, 2\], got \[4, 3\]"),
        (lambda model: model.predict(NEW), r"give \[X\]"),
        (lambda model: model.evaluate([(["a"], ["Deep"])]), "trained on numeric signals"),
        (lambda model: train([(NEW, GOLD[1:])]), "300 steps but 299 tags"),
        (lambda model: train(NIGHTS, edge_features=True), "is for the task tagger only"),
        (
            lambda model: train(frame().assign(pulse=[1, 2, "a"] * 400)),
            "row 2: the column 'pulse' holds 'a'",
        ),
        (lambda model: train(frame().drop(columns="stage")), "name the labels with"),
    ],
)
def test_what_is_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_names_that_could_mean_something_else(cli, tmp_path):
    rows = "".join(f"{n % 7},{n % 5},{n % 3},{'Null' if n < 5000 else 'walk'}\n" for n in range(6000))
    (path := tmp_path / "a.csv").write_text("x,y,z,gesture\n" + rows)
    model = train(path, max_epochs=1)
    assert {label: row["gold"] for label, row in model.evaluate(path)["types"].items()} == {"Null": 5000, "walk": 1000}
    model.save(tmp_path / "model")
    path.write_text(rows.partition("\n")[2])
    assert "needs a header" in cli("label", tmp_path / "model", path, status=1).err
    (tmp_path / "a.jsonl").write_text('{"features": [[1, 2, 3]]}')
    assert '"tags": ["' in cli("label", tmp_path / "model", tmp_path / "a.jsonl", "--json").out


def test_a_log_whose_sources_alternate_is_refused():
    with pytest.raises(InputError, match="sort the rows"):
        train(frame().sort_values("time"), sentence_column="night")


def test_a_count_of_rows_is_no_feature(caplog):
    model = train(frame().rename(columns={"time": "sample_no"}))
    assert "the features are 'pulse', 'motion'" in caplog.text
    with pytest.raises(InputError, match=r"\[T, 2\].*'pulse', 'motion'"):
        model.predict([NEW[:, :1]])


@pytest.mark.parametrize("name", ["sentence", "Sentence_ID", "night"])
def test_a_column_that_names_the_sequences_is_not_the_only_feature(name, tmp_path):
    table = frame()[["night", "stage"]].rename(columns={"night": name})
    table.to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(InputError, match="no column of tokens or features"):
        train(tmp_path / "data.csv")
    assert train(table, feature_columns=[name]).labels == sorted(STAGES)


def quiet_and_loud(steps, seed):
    """Two labels that last 64 steps, and differ a little in the spread of the first feature."""
    labels = np.arange(steps) // 64 % 2
    return np.random.default_rng(seed).normal(0, 1 + labels[:, None] * [1, 0], (steps, 2)), labels


@pytest.mark.parametrize("kind", ["around", "past"])
def test_windows_are_the_rolling_measures_of_pandas(train, kind):
    steps, labels = quiet_and_loud(5000, 0)
    steps[np.random.default_rng(0).random(steps.shape) < 0.1] = np.nan
    steps[2040:2060] = np.nan
    tagger = train([(steps, labels)], windows=kind, allow_nan=True, tol=0.5)._model
    scaling = tagger.scaling
    assert scaling.widths == [4, 16, 64]
    inputs = tagger.dense_inputs([steps, steps[:100] + 50])[:5000, -12:]
    found = inputs.reshape(5000, 3, 2, 2)
    centre, factor = (one.reshape(3, 2, 2) for one in (scaling.window_centre, scaling.window_factor))
    scores = pd.DataFrame((steps - scaling.centre) / scaling.scale)
    for number, width in enumerate(scaling.widths):
        rolling = scores[:: -1 if kind == "around" else 1].rolling(width, min_periods=1, center=kind == "around")
        trust = ((rolling.count() - 1) / (width / 2 - 1)).clip(0, 1)
        for n, measure in enumerate([rolling.mean(), np.log(rolling.var(ddof=0) + 1e-4)]):
            wanted = (measure - centre[number, n]) * factor[number, n] * trust**n
            np.testing.assert_allclose(found[:, number, n], wanted.sort_index().fillna(0), atol=2e-3)


def test_windows_are_named_and_can_be_turned_off_and_need_labels_that_last(train):
    data = [quiet_and_loud(2000, 0)]
    model = train(data)
    assert any("spread over" in weight.feature for weight in model._model.strongest(5)["features"])
    assert model.evaluate([quiet_and_loud(2000, 1)])["accuracy"] > 0.9
    sparse = [(data[0][0], [label if t % 20 == 0 else None for t, label in enumerate(data[0][1].tolist())])]
    assert train(sparse, tol=0.5)._model.scaling.widths == [8, 32]
    assert model.predict([np.array([[6.0, 0.0]])]) == [[1]]  # One step says nothing of the spread around it.
    changing = [(data[0][0], np.arange(2000) // 3 % 2)]
    for examples, options in (data, {"windows": "none"}), (data, {"features": "basic"}), (changing, {}):
        assert train(examples, tol=0.5, **options)._model.scaling.widths == []
    with pytest.raises(InputError, match="windows is for the task signal"):
        train("sample:train", windows="past")
