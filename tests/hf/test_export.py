import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

import structeg
import structeg.hf
from tests import families, toys

RELEASED = Path(__file__).parents[1] / "models/released/v1"


def trained(name, folder, **options):
    pairs = toys.pairs()
    model = structeg.fit(pairs, pairs[:9], "frozen", encoder=name, enable_progress_bar=False, tol=0.1, **options)
    model.save(folder / "model")
    return model


@pytest.mark.parametrize(("family", "epochs"), [("bert", 1), ("modernbert", 0), ("xlm-roberta", 0), ("t5", 0)])
def test_a_transformers_folder_predicts_as_the_run(family, epochs, cli, tmp_path):
    model = trained(families.save(family, tmp_path / "encoder"), tmp_path, finetune_epochs=epochs)
    shutil.rmtree(tmp_path / "encoder")
    cli("export", tmp_path / "model", tmp_path / "out", "--format", "transformers")
    tagger = pipeline("token-classification", str(tmp_path / "out"))
    long = [word for words, _ in toys.pairs(9, 1) for word in words]
    for words in (
        ["Mei", "a.b", "</s>", "\u200b", "the", "dog"],
        long,
    ):
        starts = [len(" ".join(words[:n])) + bool(n) for n in range(len(words))]
        rows = tagger([words], is_split_into_words=True, ignore_labels=[])[0]
        firsts = [next(row for row in rows if row["start"] >= start) for start in starts]
        (tags,), (marginals,) = model.predict([words]), model.marginals([words])
        assert [row["entity"] for row in firsts] == tags
        assert [row["score"] for row in firsts] == pytest.approx([p[t] for p, t in zip(marginals, tags)], abs=1e-3)
    text = "Ada saw the dog near the hill. Mei's dog saw Ada.\n\nOmar saw Leeds."
    found = [(row["word"], row["entity_group"], row["start"]) for row in tagger(text, aggregation_strategy="first")]
    assert found == [entity[:3] for entity in model.entities([text])[0]]
    card = (tmp_path / "out/README.md").read_text()
    assert all(fact in card for fact in (f"gap: {model.report.gap}", "sentences: 30", 'objective: "hinge"'))
    assert str(tmp_path) not in card


def test_onnxruntime_alone_reproduces_the_tags(cli, tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    model = trained(families.save("roberta", tmp_path / "encoder"), tmp_path)
    assert cli("export", tmp_path / "model", tmp_path / "out", "--format", "onnx").err == ""
    monkeypatch.chdir(tmp_path / "out")
    (code,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    assert b"structeg/" not in Path("model.onnx").read_bytes()
    for words in [["Ada"], *(words[:7] for words, _ in toys.pairs(5, 1))]:
        capsys.readouterr()
        exec(re.sub(r'\["Ada".*?\]', json.dumps(words), code), {})
        assert capsys.readouterr().out == f"{model.predict([words])[0]}\n"


@pytest.mark.parametrize(
    ("kind", "reason"), [("hybrid", "sparse features"), ("tagger", "no encoder"), ("parser", "its task is parser")]
)
def test_a_model_that_does_not_fit_says_why(kind, reason, cli, tmp_path):
    assert reason in cli("export", RELEASED / kind / "model", tmp_path / "out", status=1).err
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_export_is_replaced(encoder, cli, tmp_path):
    trained(encoder, tmp_path)
    for _ in range(2):
        cli("export", tmp_path / "model", tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    for folder in ("out", "model"):
        assert "no export wrote" in cli("export", tmp_path / "model", tmp_path / folder, status=1).err
    trained(encoder, tmp_path, last_subword=True)
    assert "last_subword" in cli("export", tmp_path / "model", tmp_path / "new", status=1).err
