"""Tables of signals and of tokens: which column is what, and that labels and ids stay text."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import structeg
from structeg import InputError
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from tests import toys

pytestmark = pytest.mark.quick


def table(steps=120, seed=0, labels=("calm", "alert")):
    random = np.random.default_rng(seed)
    states = np.arange(steps) // 10 % len(labels)
    pulse, motion = (60 + 3 * states + random.normal(size=steps)).round(2), random.normal(size=steps).round(2)
    return pd.DataFrame({"pulse": pulse, "motion": motion, "state": np.array(labels)[states]})


def read(data, **options):
    return DataReader(options).training(KINDS["tagger"], data)


def steps_of(data, **options):
    return [(sentence.inputs.tolist(), sentence.labels) for sentence in read(data, **options).sentences]


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="a.csv"):
        (tmp_path / name).write_text(contents if isinstance(contents, str) else contents.to_csv(index=False))
        return tmp_path / name

    return save


@pytest.mark.parametrize(("wild", "count"), [(65535, 1), (-9999, 12), (1e30, 3)])
def test_wild_readings_cost_next_to_nothing(wild, count, train):
    clean, new = table(300), table(600, seed=1)
    spiked = clean.copy()
    spiked.loc[np.arange(count) * 23 + 5, "pulse"] = wild
    accuracy = train(clean).evaluate(new)["accuracy"]
    assert accuracy > 0.95
    assert train(spiked).evaluate(new)["accuracy"] == pytest.approx(accuracy, abs=0.02)


def test_a_rare_label_far_from_the_rest_is_still_learned(train):
    rare = table(400)
    rare.loc[100:109, ["pulse", "state"]] = 500.0, "high"
    rare.loc[200:209, ["pulse", "state"]] = 50_000.0, "higher"
    assert train(rare, C=3).evaluate(rare)["macro_f1"] > 0.95


def test_a_wild_number_in_a_taggers_numeric_column(train):
    random = np.random.default_rng(0)
    rows = [[("x", str(size + random.normal(0, 0.2))) for size in sizes] for sizes in random.integers(2, size=(60, 4))]
    examples = [(row, ["big" if float(size) > 0.5 else "small" for _, size in row]) for row in rows]
    examples[0][0][0] = "x", "65535"
    assert train(examples[:40], numeric_columns=[2], C=1).evaluate(examples[40:], numeric_columns=[2])["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("name", "values", "sequences"),
    [
        ("ClipID", np.arange(120) // 10 % 4, 12),
        ("user", np.arange(120) // 20 % 3, 6),
        ("take", np.arange(120) // 30, 1),
        ("row_id", np.arange(120) * 7, 1),
        ("sequence", 123456789012345670 + np.arange(120) // 40, 3),
        ("trial_id", np.repeat(["1.1", "1.10"], 60), 2),
        ("code", np.arange(120) // 10 % 2 * 5, 1),
        ("state_2", np.roll(np.arange(120) // 10 % 2, 1), 1),
        ("gesture_id", np.arange(120) // 10 % 2, 1),
        ("rater2", np.arange(120) % 3, 1),
    ],
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_ids_and_other_labels_are_no_features(name, values, sequences, in_memory, saved, caplog):
    frame = table()
    frame.insert(2, name, values)
    data = read(frame if in_memory else saved(frame))
    assert (data.layout.feature_columns, len(data.sentences)) == (["pulse", "motion"], sequences)
    assert f"the column {name!r}" in caplog.text
    assert "the label is 'state', and the features are 'pulse', 'motion'" in caplog.text
    if values.dtype.kind == "i":
        assert read(frame, feature_columns=["pulse", name]).sentences[0].inputs.shape[1] == 2


def test_measurements_that_resemble_ids_or_labels_are_features(caplog):
    random = np.random.default_rng(0)
    frame = table().iloc[:, ::-1].assign(**{f"x{n}": random.normal(size=120) for n in range(12)})
    frame = frame.assign(humid=random.integers(50, size=120), activity_count=random.integers(900, size=120))
    frame = frame.assign(whole_pulse=frame.pulse.round(), door=np.arange(120) // 7 % 2)
    assert read(frame).layout.feature_columns == list(frame.columns[1:])
    assert all(repr(name) in caplog.text for name in frame.columns)


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (("none", "1", "2"), ["none", "1", "2"]),
        (("1.1", "1.10"), ["1.1", "1.10"]),
        (("1", "01"), ["1", "01"]),
        (("1", "1.0"), ["1", "1.0"]),
        (("1.0", "2.0", ""), [1, 2, None]),
        (("1", "2", "NA"), [1, 2, None]),
        (("123456789012345678", "123456789012345679"), [123456789012345678, 123456789012345679]),
    ],
)
def test_a_files_labels_are_text(written, labels, saved, train):
    path = saved(table(labels=written))
    assert read(path).sentences[0].labels[: 10 * len(labels) : 10] == [own and str(own) for own in labels]
    assert set(train(path).predict([table(labels=written).iloc[:, :2].to_numpy()])[0]) == set(labels) - {None}


@pytest.mark.parametrize("labels", [("0", "1"), (0, 1)])
def test_labels_come_back_as_they_were_given(labels, train, cli, tmp_path):
    frame = table(labels=labels)
    signal = frame.iloc[:, :2].to_numpy()
    for data in (frame, [(signal, frame.state.tolist())], [(signal, frame.state.to_numpy())]):
        train(data).save(tmp_path / "model")
        model = structeg.load(tmp_path / "model")
        assert set(model.predict([signal])[0]) == set(model.marginals([signal])[0][0]) == set(labels)
    train([{"tokens": ["a", "b"], "tags": list(labels)}]).save(tmp_path / "model")
    (tmp_path / "new.jsonl").write_text('{"tokens": ["a", "b"]}')
    assert str(list(labels)).replace("'", '"') in cli("label", tmp_path / "model", tmp_path / "new.jsonl").out


def test_masked_steps_are_missing(train):
    frame = table()
    gappy = frame.iloc[:, :2].to_numpy(copy=True)
    gappy[3, 0] = np.nan
    masked = np.ma.masked_array(np.nan_to_num(gappy, nan=7.0), np.isnan(gappy))
    labels = np.ma.masked_array(frame.state.to_numpy(), np.arange(120) == 5)
    for signal in (masked, list(masked)):
        with pytest.raises(InputError, match=r"\[3, 0\] is NaN, masked"):
            train([(signal, labels)])
    (sentence,) = read([(masked, labels)], allow_nan=True).sentences
    assert np.array_equal(sentence.inputs, gappy, equal_nan=True)
    assert sentence.labels[4:7] == ["calm", None, "calm"]


def test_numbers_never_train_as_words(saved, train):
    frame = table()
    spaced = saved(frame.to_string(index=False), "spaced.txt")
    for path in (saved(frame.to_csv(index=False, header=False)), spaced):
        with pytest.raises(InputError, match="the tokens are numbers; a signal needs a header"):
            train(path)
    assert steps_of(spaced, format="table", separator="space") == steps_of(frame)
    for readings in (frame.pulse.to_numpy(), frame.pulse.tolist(), frame.pulse):
        assert steps_of([(readings, frame.state)]) == steps_of(frame[["pulse", "state"]])
    assert len(train([(frame.pulse.to_numpy(), frame.state)]).predict([np.ones(3)])[0]) == 3
    with pytest.raises(InputError, match="give a signal as an array"):
        train([([3, 1, 4], ["a", "b", "a"])])
    assert read(saved("3 a\n1 b\n", "digits.txt"), token_column=1).sentences[0].inputs == [["3", "1"]]
    assert read([(["in"], ["O"]), ([2.5], ["B-X"]), (["so", "on"], ["O", "O"])]).sentences[1].inputs == [["2.5"]]


FORMS = {
    "R's row names": lambda frame: frame.set_axis(range(1, 121)).to_csv(
        index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "a line break": lambda frame: frame.assign(note=['two\n\n# "lines",'] + ["x"] * 119).to_csv(index=False),
    "units": lambda frame: frame.to_csv(index=False).replace("\n", "\nbpm,m/s,\n", 1),
    "a title and units": lambda frame: "Night 1,,\n" + frame.to_csv(index=False).replace("\n", "\n[bpm],[g],-\n", 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_programs_write_it(form, saved, train, cli, tmp_path):
    path = saved(FORMS[form](table()))
    assert steps_of(path) == steps_of(table())
    train(path).save(tmp_path / "model")
    again = saved(cli("label", tmp_path / "model", path).out, "out.csv")
    assert steps_of(again) == steps_of(table())


def test_errors_name_the_line_after_a_cell_of_several(saved):
    with pytest.raises(InputError, match=r"a.csv:4: the row has 2 columns"):
        read(saved('x,note,label\n1.5,"a\nb",on\n2.5,off\n1,c,on\n'), format="table")


def test_a_sensor_that_is_wholly_empty_is_missing(saved, train):
    model = train(table(), allow_nan=True)
    wanted = model.evaluate(table().assign(motion=np.nan))
    assert wanted["accuracy"] > 0.9
    assert model.evaluate(saved(table().assign(motion=""))) == model.evaluate(table().assign(motion=None)) == wanted


def tokens_table(**columns):
    rows = [(n, word, tag) for n, pair in enumerate(toys.pairs(8)) for word, tag in zip(*pair)]
    return pd.DataFrame(rows, columns=list(columns.values()) or ["sentence_id", "word", "tag"])


@pytest.mark.parametrize("options", [{}, {"sentence_column": "Satz", "token_column": "Wort", "label_column": "Art"}])
def test_a_frame_with_a_token_in_each_row(options, saved, train):
    frame = tokens_table(**options)
    model = train(frame, **options)
    assert model.report == train(saved(frame), **options).report == train(toys.pairs(8)).report
    assert model.evaluate(frame) == model.evaluate(saved(frame)) == model.evaluate(toys.pairs(8))
    assert model.predict(frame.iloc[:, :2]) == model.predict([words for words, _ in toys.pairs(8)])


def test_a_quoted_line_break_in_a_table_of_tokens(saved):
    text = 'word,tag,note\nAda,B-PER,"first\n\nname"\n",O,\nsings,O,\n",O,\n'
    assert [sentence.inputs for sentence in read(saved(text)).sentences] == [[["Ada", '"', "sings", '"']]]


@pytest.mark.parametrize("kind", ["signal", "tokens"])
def test_written_labels_are_no_formulas_and_replace_earlier_ones(kind, saved, train, cli, tmp_path):
    labels = "=1+1", "@SUM(A1)", "-1"
    words = pd.DataFrame({"word": ["a", "@b", "c"] * 3, "tag": labels * 3})
    path = saved(table(labels=labels) if kind == "signal" else words)
    train(path, C=3).save(tmp_path / "model")
    first = cli("label", tmp_path / "model", path, "--confidence").out
    header, *rows = csv.reader(io.StringIO(first))
    assert {row[header.index("predicted")] for row in rows} == {"'=1+1", "'@SUM(A1)", "-1"}
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row)
    assert cli("label", tmp_path / "model", saved(first, "out.csv"), "--confidence").out == first
    again = read(tmp_path / "out.csv", label_column="predicted")
    assert set(again.sentences[0].labels) == set(labels)
    assert "confidence" not in again.layout.feature_columns


@pytest.mark.parametrize("written", ["1,234,036.25", "1.234.036,25", "1 234 036,25", "1\u202f234\u202f036,25"])
def test_a_column_with_marks_between_thousands_is_a_feature(written, saved):
    rows = "".join(f"{60 + t % 3};{written};{'AB'[t // 2]}\n" for t in range(3)) + "62;7;B\n"
    ((vectors, _),) = steps_of(saved("pulse;load;stage\n" + rows))
    assert [load for _, load in vectors] == [1234036.25] * 3 + [7]


@pytest.mark.parametrize("kind", ["signal", "tagger"])
def test_rare_states_far_from_the_rest_are_told_apart(kind, train):
    states = np.tile(np.repeat([0, 1, 0, 2], [120, 5, 120, 5]), 6)
    watts = np.random.default_rng(0).normal(np.array([2, 800, 1200])[states], np.array([1, 40, 40])[states])
    if kind == "signal":
        model = train([(watts, states)])
        assert model.predict([np.full(5, 800.0), np.full(5, 1200.0)]) == [[1] * 5, [2] * 5]
    else:
        examples = [([("x", str(reading))], [str(state)]) for reading, state in zip(watts, states)]
        model = train(examples, numeric_columns=[2], C=1)
        assert model.predict([[("x", "800")], [("x", "1200")]]) == [["1"], ["2"]]


@pytest.mark.parametrize("name", ["activity", "sent", "user", "id", "target_speed", "word"])
def test_a_sensor_with_the_name_of_another_role_is_a_feature(name):
    random = np.random.default_rng(0)
    counts = random.integers(18, size=120)
    readings = {"id": random.normal(size=120), "target_speed": np.arange(120) // 4 % 6 / 2}.get(name, counts)
    frame = pd.DataFrame({"session": np.arange(120) // 40, "cell_id": counts[::-1], name: readings}).join(table())
    data = read(frame)
    assert (data.layout.feature_columns, len(data.sentences)) == ([name, "pulse", "motion"], 3)


def test_a_column_that_nearly_repeats_the_labels_is_asked_about():
    frame = table()
    frame.insert(2, "pir", np.roll(np.arange(120) // 10 % 2, 1))
    with pytest.raises(InputError, match=r"'pir' nearly repeats the labels.*feature_columns"):
        read(frame)
    assert read(frame[["pir", "state"]]).layout.feature_columns == ["pir"]


def test_named_readings_make_a_signal_beside_a_column_named_like_tokens():
    assert steps_of(table().assign(form="a"), feature_columns=["pulse", "motion"]) == steps_of(table())


def test_label_never_replaces_a_column_of_the_users(saved, train, cli, tmp_path):
    path = saved(table().assign(predicted_2="mine"))
    train(path).save(tmp_path / "model")
    assert cli("label", tmp_path / "model", path).out.startswith("pulse,motion,state,predicted_2,predicted\n")
    path = saved(table().rename(columns={"motion": "predicted"}))
    train(path, feature_columns=["pulse", "predicted"]).save(tmp_path / "model")
    assert "would replace the feature 'predicted'" in cli("label", tmp_path / "model", path, status=1).err
