import json

import pytest

import structeg
from structeg import InputError
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from structeg.text.tags import Tagging

pytestmark = pytest.mark.quick
TEXT = "Hi 😀😀 all.\r\nAda Marsh left Leeds. Then Omar came."
NAMES = [("Ada Marsh", "PER"), ("Leeds", "LOC"), ("Omar", "PER")]


def spans(utf16=False, lf=False):
    shift = 2 * utf16 - lf
    return [(TEXT.index(name) + shift, TEXT.index(name) + len(name) + shift, kind, name) for name, kind in NAMES]


def studio(found):
    return [{"start": start, "end": end, "text": name, "labels": [kind]} for start, end, kind, name in found]


def task(found):
    results = [{"type": "labels", "from_name": "ner", "to_name": "body", "value": value} for value in studio(found)]
    cancelled = {"result": [], "was_cancelled": True}
    return {"data": {"body": TEXT}, "annotations": [{"result": [*results, {"type": "choices"}]}, cancelled]}


RECORDS = {
    "doccano": lambda found: {"text": TEXT, "label": [list(span[:3]) for span in found]},
    "relations": lambda found: {
        "text": TEXT,
        "entities": [{"id": n, "label": s[2], "start_offset": s[0], "end_offset": s[1]} for n, s in enumerate(found)],
    },
    "prodigy": lambda found: {
        "text": TEXT,
        "spans": [{"start": start, "end": end, "label": kind} for start, end, kind, _ in found],
        "answer": "accept",
    },
    "minimal": lambda found: {"text": TEXT, "label": studio(found)},
    "studio": task,
}


def entities(data, **options):
    found = []
    for sentence in DataReader(options).training(KINDS["tagger"], data).sentences:
        words = sentence.inputs[0]
        found += [(" ".join(words[begin:end]), kind) for begin, end, kind in Tagging("IOB2").spans(sentence.labels)]
    return found


def saved(folder, *records, array=False):
    path = folder / ("a.json" if array else "a.jsonl")
    path.write_text(json.dumps(records, indent=1) if array else "".join(json.dumps(r) + "\n" for r in records))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    structeg.fit([(TEXT, [span[:3] for span in spans()])], objective="log", C=30, enable_progress_bar=False).save(
        folder
    )
    return folder


@pytest.mark.parametrize("dialect", RECORDS)
@pytest.mark.parametrize(("utf16", "lf"), [(False, False), (True, False), (False, True), (True, True)])
def test_each_dialect_is_read_and_written_back_as_it_counts(dialect, utf16, lf, model, cli, tmp_path):
    record = RECORDS[dialect](spans(utf16, lf))
    path = saved(tmp_path, record, array=dialect in ("studio", "minimal"))
    assert entities(path) == NAMES
    assert json.loads(cli("evaluate", model, path, "--json").out)["f1"] == 1
    path.write_text(once := cli("label", model, path).out)
    assert cli("label", model, path).out == once
    (written,) = json.loads(once) if path.suffix == ".json" else [json.loads(once)]
    if dialect == "studio":
        (prediction,) = written.pop("predictions")
        assert [result["value"] for result in prediction["result"]] == studio(spans(utf16, lf))
        assert {(result["from_name"], result["to_name"]) for result in prediction["result"]} == {("ner", "body")}
    else:
        (key,) = (key for key in written if key.startswith("gold_"))
        assert written.pop(key) == record[key[5:]]
    assert written == record


@pytest.mark.parametrize("offsets", ["characters", "utf16"])
def test_the_labels_of_raw_text_are_read_back(offsets, model, cli, tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(TEXT.encode())
    path = tmp_path / "a.jsonl"
    path.write_text(cli("label", model, tmp_path / "a.txt", "--offsets", offsets).out)
    assert entities(path) == NAMES
    assert "not used" not in caplog.text
    assert json.loads(cli("evaluate", model, path, "--json").out)["f1"] == 1
    again = [one for line in cli("label", model, path).out.splitlines() for one in json.loads(line)["entities"]]
    assert [tuple(one.values()) for one in again] == spans(utf16=offsets == "utf16")


def test_where_nothing_shows_how_spans_count_an_option_does(tmp_path):
    path = saved(tmp_path, {"text": "😀我在北京住", "label": [[4, 6, "LOC"]]})
    with pytest.raises(structeg.InputError, match=r"a.jsonl:1: .*the option offsets"):
        entities(path)
    assert entities(path, offsets="utf16") == [("北 京", "LOC")]


def test_mended_spans_get_one_warning_each(tmp_path, caplog):
    text = "The Bank of Leeds hired Marshes. Yahoo! Japan grew."
    marks = [[3, 18, "ORG"], [12, 17, "LOC"], [4, 8, "X"], [24, 29, "PER"], [33, 45, "ORG"]]
    records = [{"text": text, "label": marks}] * 2 + [{"text": "No", "spans": [], "answer": "reject"}]
    path = saved(tmp_path, *records)
    assert entities(path) == [("Bank of Leeds", "ORG"), ("Marsh", "PER"), ("Yahoo ! Japan", "ORG")] * 2
    counts = {word: message[-10:] for message in caplog.messages for word in message.split()}
    assert len(caplog.messages) == 3
    assert [counts[word] for word in ("white", "cut", "rejected,")] == [f"({n} in all)" for n in (2, 2, 1)]
    model = structeg.fit(path, task="tagger", C=10, enable_progress_bar=False)
    assert "do not train the model (4 in all)" in caplog.text
    assert ("Marsh", "PER", 24, 29) in [entity[:4] for entity in model.entities([text])[0]]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ([[0, 9, "PER"]], "outside the text"),
        ([[-1, 2, "PER"]], "outside the text"),
        ([[2, 2, "PER"]], "does not end after"),
        (["positive"], "must hold spans"),
        ([{"start": 0, "end": 3, "labels": ["PER"], "text": "Eve"}], "is quoted as 'Eve'"),
    ],
)
def test_a_bad_span_names_its_line(label, cause, tmp_path):
    records = {"text": "Ada", "label": []}, {"text": "Ada", "label": label}
    with pytest.raises(structeg.InputError, match=f"a.jsonl:2: .*{cause}"):
        entities(saved(tmp_path, *records))
    with pytest.raises(structeg.InputError, match=f"a.json:6, item 2: .*{cause}"):
        entities(saved(tmp_path, *records, array=True))


@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_brat(bom, model, cli, tmp_path):
    (folder := tmp_path / "brat").mkdir()
    rows = [f"T{n}\t{s[2]} {s[0] + len(bom)} {s[1] + len(bom)}\t{s[3]}\n" for n, s in enumerate(spans(), 1)]
    (folder / "a.txt").write_bytes((bom + TEXT).encode())
    (folder / "a.ann").write_text("".join(rows) + "R1\tNear Arg1:T1 Arg2:T2\n#1\tAnnotatorNotes T1\tsure\n")
    (folder / "b.txt").write_text("Ada\nMarsh and Omar")
    (folder / "b.ann").write_text("T1\tPER 0 3;4 9\tAda Marsh\n")
    (folder / "annotation.conf").write_text("[entities]\n")
    assert entities(folder) == [*NAMES, ("Ada Marsh", "PER")]
    assert "--output" in cli("label", model, folder, status=1).err
    assert "exists" in cli("label", model, folder, "--output", folder, status=1).err
    cli("label", model, folder, "--output", tmp_path / "out")
    assert (tmp_path / "out/a.ann").read_text() == "".join(rows)
    assert (tmp_path / "out/a.txt").read_bytes() == (folder / "a.txt").read_bytes()
    (folder / "b.ann").write_text("\nT1\tPER 0 99\tAda\n")
    assert "b.ann:2: " in cli("evaluate", model, folder, status=1).err


def test_raw_text_gives_offsets_into_the_file(model, cli, tmp_path):
    book = (TEXT + "\r\n\r\n") * 300
    (tmp_path / "book.txt").write_bytes(book.encode())
    rows = [json.loads(line) for line in cli("label", model, tmp_path / "book.txt", "--format", "raw").out.splitlines()]
    assert all(book[row["start"] : row["end"]] == row["sentence"] for row in rows)
    found = [(book[e["start"] : e["end"]], e["type"], e["start"], e["end"]) for row in rows for e in row["entities"]]
    assert [entity[:2] for entity in found] == NAMES * 300
    by_text = structeg.load(model).entities(["", book, ["Omar", "came"]])
    assert [[entity[:4] for entity in own] for own in by_text] == [[], found, [("Omar", "PER", 0, 1)]]


def test_a_space_at_an_edge_does_not_decide_how_to_count(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "😀 (Oslo now", "label": [[3, 8, "LOC"]]}))
    with pytest.raises(InputError, match="offsets"):
        structeg.fit(tmp_path / "a.jsonl")


def test_predictions_for_a_new_task_name_the_projects_controls(tmp_path, cli, caplog):
    result = {
        "type": "labels",
        "from_name": "ner",
        "to_name": "txt",
        "value": {"start": 0, "end": 3, "labels": ["PER"]},
    }
    task = {"data": {"text": "Ada sings"}}
    (tmp_path / "a.json").write_text(json.dumps([task | {"annotations": [{"result": [result]}]}]))
    (tmp_path / "new.json").write_text(json.dumps([task, {"text": "Ada sings", "annotation_id": 2}]))
    model = structeg.fit(tmp_path / "a.json", enable_progress_bar=False)
    with pytest.raises(structeg.InputError, match="under another key"):
        model.evaluate([{"text": "Ada sings", "tag": [[0, 3, "PER"]]}])
    model.evaluate([{"text": "Ada sings", "label": []}])
    assert "no text has a span" in caplog.text
    model.save(tmp_path / "model")
    full, short = json.loads(cli("label", tmp_path / "model", tmp_path / "new.json").out)
    assert full["predictions"][0]["result"][0].items() >= {"from_name": "ner", "to_name": "txt"}.items()
    assert short["label"][0]["labels"] == ["PER"]
