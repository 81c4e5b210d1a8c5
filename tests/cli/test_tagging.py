"""The tagger's schemes, formats and outputs."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import structeg
from structeg.io.sources import SAMPLE
from structeg.models.predictor import open_model
from structeg.text.tags import Tagging
from tests import toys


def rows(text):
    return [[line.split() for line in block.splitlines()] for block in text.strip().split("\n\n")]


def report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def sample(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    fit(folder, "sample:train", "--data.val", "sample:dev")
    return folder / "model"


@pytest.mark.parametrize("scheme", ["IOB1", "BIOES", "BILOU", "BMES"])
def test_output_is_in_the_users_scheme(scheme, fit, cli, tmp_path):
    blocks = [
        zip([w for w, _ in block], Tagging(scheme).convert([tag for _, tag in block])) for block in rows(toys.columns())
    ]
    (path := tmp_path / "train.txt").write_text("\n\n".join("\n".join(map(" ".join, block)) for block in blocks))
    fit(tmp_path, path)
    assert all(gold == found for block in rows(cli("label", tmp_path / "model", path).out) for _, gold, found in block)


def test_illegal_tags_unseen_labels_and_a_long_sentence(fit, cli, tmp_path):
    (tmp_path / "train.txt").write_text(toys.columns() + "\nAda I-PER\n\n" * 2 + "the B-THING\ndog I-THING\n" * 1000)
    (tmp_path / "test.txt").write_text("Ada B-NEW\n\nMei B-NEW\n")
    assert fit(tmp_path, tmp_path / "train.txt").err.count("break the IOB2 scheme") == 1
    done = cli("evaluate", tmp_path / "model", tmp_path / "test.txt", "--json")
    assert (json.loads(done.out)["gold"], json.loads(done.out)["correct"], done.err.count("warning")) == (2, 0, 1)
    assert structeg.load(tmp_path / "model").predict([[], ["the", "dog"] * 1000]) == [[], ["B-THING", "I-THING"] * 1000]


def test_feature_columns_and_crfpp_templates(fit, cli, tmp_path):
    (tmp_path / "train.txt").write_text("x a A\nx b B\n\nx b B\nx b B\nx a A\n")
    (tmp_path / "template").write_text("U0:%x[0,1]\nB\nB1:%x[-1,0]\n")
    for features in ("default", tmp_path / "template"):
        fit(
            tmp_path,
            tmp_path / "train.txt",
            "--data.feature_columns",
            "[2]",
            "--model.features",
            features,
            "--model.C",
            1,
        )
        assert structeg.load(tmp_path / "model").predict([[("x", "a"), ("x", "a"), ("x", "b")]]) == [["A", "A", "B"]]
    assert "U0:a -> A" in cli("inspect", tmp_path / "model").out


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.conllu", "# text = ab c\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\t_\tA\t_\t_\t0\tr\t_\t_\n"
         "2\tb\t_\tB\t_\t_\t1\tr\t_\t_\n2.1\te\t_\tE\t_\t_\t_\t_\t_\t_\n\n", []),
        ("a.txt", "A\tw=a\tn:0.5\nB\tw=b\n\n", ["--data.format", "crfsuite"]),
        ("a.dat", "1 qid:1 1:1 # a\n2 qid:1 2:1\n", []),
    ],
    ids=["conllu", "crfsuite", "svmhmm"],
)  # fmt: skip
def test_a_file_that_the_model_fits_is_written_back_unchanged(name, text, options, fit, cli, tmp_path):
    (tmp_path / name).write_text(text)
    fit(tmp_path, tmp_path / name, "--model.C", 10, *options)
    assert cli("label", tmp_path / "model", tmp_path / name).out == text


def test_text_json_lines_and_empty_lines(sample, cli, tmp_path):
    (tmp_path / "new.txt").write_text("Ada Marsh moved to Leeds .\n\nNothing was decided .\n")
    assert cli("label", sample, tmp_path / "new.txt").out.split("\n")[:2] == [
        "Ada/B-PER Marsh/I-PER moved/O to/O Leeds/B-LOC ./O",
        "",
    ]
    out = cli("label", sample, tmp_path / "new.txt", "--json", "--nbest", 3).out
    first, empty, _ = map(json.loads, out.splitlines())
    assert [(e["text"], e["type"]) for e in first["entities"]] == [("Ada Marsh", "PER"), ("Leeds", "LOC")]
    assert (first["nbest"][0]["tags"], empty["tags"]) == (first["tags"], [])
    (tmp_path / "new.jsonl").write_text(out)
    assert json.loads(cli("evaluate", sample, tmp_path / "new.jsonl", "--json").out)["f1"] == 1


@pytest.fixture(scope="module")
def wide(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "train.txt").write_text(toys.columns().replace(" ", " x y "))
    fit(folder, folder / "train.txt")
    return folder / "model"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ada saw the dog\n", "Ada/B-PER saw/O the/B-THING dog/I-THING\n"),
        ("Ada saw\nMei fed Omar\n", "Ada/B-PER saw/O\nMei/B-PER fed/O Omar/B-PER\n"),
        ("# saw Ada\n", " saw/O Ada/B-PER\n"),
        ("Ada x y O\n", "Ada x y O B-PER\n"),
        ("Ada\nsaw\n", "Ada\tB-PER\nsaw\tO\n"),
        ('{"tokens": ["Ada"]}\n', '{"tokens": ["Ada"], "tags": ["B-PER"]}\n'),
    ],
)
def test_label_tells_text_from_columns(text, expected, wide, cli, tmp_path):
    (tmp_path / "new.txt").write_text(text)
    assert cli("label", wide, tmp_path / "new.txt").out.endswith(expected)


@pytest.mark.parametrize(
    ("text", "cause"), [("1\tAda\tB-PER\n2\tsaw\tO\n", "--token_column"), ("Ada ?\n", "no token has a known label")]
)
def test_evaluate_refuses_what_it_cannot_score(text, cause, sample, cli, tmp_path):
    (tmp_path / "test.txt").write_text(text)
    assert cause in cli("evaluate", sample, tmp_path / "test.txt", status=1).err


def test_a_named_corpus_keeps_its_own_columns(fit, cli, tmp_path):
    (tmp_path / "train.txt").write_text("O moved\nB-PER Ada\nO .\n")
    fit(tmp_path, tmp_path / "train.txt", "--data.token_column", 2, "--data.label_column", 1)
    assert json.loads(cli("evaluate", tmp_path / "model", "sample:test", "--json").out)["accuracy"] > 0.5


def test_a_chunk_beside_an_unknown_label_does_not_count(sample, cli, tmp_path):
    (tmp_path / "test.txt").write_text("Ada B-PER\nMarsh ?\nmoved O\nto O\nLeeds B-LOC\n. O\n")
    scores = json.loads(cli("evaluate", sample, tmp_path / "test.txt", "--json").out)
    assert (scores["gold"], scores["f1"]) == (1, 1)


def test_confidences_and_nbest_equal_enumeration(sample, cli, tmp_path):
    model, words = open_model(sample), ["Zed", "Perth", "Water"]
    matrix = model.prepare([[words]])
    emissions = [model.weights[matrix.attributes[a:b]].sum(0) for a, b in itertools.pairwise(matrix.pointers[:4])]
    chances = {}
    for path in itertools.product(range(len(model.labels)), repeat=3):
        if model.tagging.convert(tags := [model.labels[k] for k in path]) == tags:
            score = sum(row[k] for row, k in zip(emissions, path)) + model.transitions[path[:-1], path[1:]].sum()
            chances[tuple(tags)] = np.exp(
                model.sharpness * (score + model.weights[-2, path[0]] + model.weights[-1, path[-1]])
            )
    chances = {tags: chance / sum(chances.values()) for tags, chance in chances.items()}
    (tmp_path / "new.txt").write_text("\n".join(words))
    found = json.loads(cli("label", sample, tmp_path / "new.txt", "--json", "--nbest", 5, "--confidence").out)
    assert [one["probability"] for one in found["nbest"]] == pytest.approx(sorted(chances.values(), reverse=True)[:5])
    assert found["confidences"][1] == pytest.approx(
        sum(p for tags, p in chances.items() if tags[1] == found["tags"][1]), abs=1e-6
    )
    span = tuple(found["entities"][0][key] for key in ("start", "end", "type"))
    assert found["entities"][0]["confidence"] == pytest.approx(
        sum(p for tags, p in chances.items() if span in model.tagging.spans(tags)), abs=1e-6
    )


def test_hinge_confidences_are_calibrated_on_dev_data(sample, cli):
    tokens = [row for block in rows(cli("label", sample, "sample:dev", "--confidence").out) for row in block]
    assert np.mean([float(row[3]) for row in tokens]) == pytest.approx(
        np.mean([row[1] == row[2] for row in tokens]), abs=0.02
    )


def test_partly_labelled_sentences(fit, cli, tmp_path):
    (tmp_path / "train.txt").write_text(toys.columns().replace("the B-THING", "the ?", 40))
    assert "a local optimum" in fit(tmp_path, tmp_path / "train.txt").err
    fit(tmp_path, tmp_path / "train.txt", "--config", "adamw", "--data.batch_size", 8)
    assert structeg.load(tmp_path / "model").predict([["Ada", "fed", "the", "cat"]]) == [
        ["B-PER", "O", "B-THING", "I-THING"]
    ]
    (tmp_path / "train.txt").write_text("Ada B-PER\nLee I-PER\n\nx O\ny I-PER\nz ?\n")
    assert "train.txt:4: no legal IOB2" in fit(tmp_path, tmp_path / "train.txt", "--config", "adamw", status=1).err


def test_l1_makes_the_saved_model_small(fit, tmp_path):
    for l1 in (0, 0.5):
        fit(tmp_path / str(l1), "sample:train", "--config", "crf", "--model.l1", l1)
    dense, sparse = (next((tmp_path / name).glob("model/*.safetensors")).stat().st_size for name in ("0", "0.5"))
    assert sparse < dense / 10
    assert report(tmp_path / "0.5")["converged"]


def test_retraining_keeps_the_duals_of_unchanged_sentences(fit, tmp_path):
    blocks = (SAMPLE / "train.conll").read_text().split("\n\n")
    (tmp_path / "less.txt").write_text("\n\n".join(blocks[:4:-1]))
    fit(tmp_path / "less", tmp_path / "less.txt", "--config", "crf")
    fit(tmp_path / "cold", "sample:train", "--config", "crf")
    log = fit(tmp_path / "warm", "sample:train", "--config", "crf", "--model.init_from", tmp_path / "less").err
    assert f"{len(blocks) - 5} of the {len(blocks)} examples" in log
    assert report(tmp_path / "warm")["passes"] < report(tmp_path / "cold")["passes"]
    assert report(tmp_path / "warm")["primal"] == pytest.approx(report(tmp_path / "cold")["primal"], rel=1e-4)


def test_label_answers_a_pipe_line_by_line_and_imports_no_torch(sample):
    code = "import sys; from structeg.cli import main; main(); sys.exit('torch' in sys.modules)"
    with subprocess.Popen(
        [sys.executable, "-c", code, "label", sample], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        for place in ("Leeds", "Lisbon"):
            os.write(process.stdin.fileno(), f"Ada moved to {place} .\n".encode())
            assert f"{place}/B-LOC" in process.stdout.readline()
    assert process.returncode == 0


def test_a_message_names_the_file_within_a_folder(fit, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.conll").write_text(toys.columns())
    (tmp_path / "data/b.conll").write_text("Ada B-PER\n\nsaw O\nMei I-PER\n")
    assert "b.conll:3: the tags break" in fit(tmp_path, tmp_path / "data").err
