"""Each tool's file gives the same entities, and `label` writes it back so that it reads the same."""

import json
from functools import partial

import pytest

import structeg
from structeg.errors import InputError
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from structeg.text.tags import IOB2
from tests import toys

train = partial(structeg.fit, enable_progress_bar=False)
ENTITIES = [[("Ilsa Varn", "PER"), ("Korm", "LOC")], [("Odo", "PER")]]
ROWS = [("Ilsa Varn left Korm .", "B-PER I-PER O B-LOC O"), ("Odo waved .", "B-PER O O")]
PAIRS = [(words.split(), tags.split()) for words, tags in ROWS]
TEXTS = [("Ilsa Varn left Korm.", [[0, 9, "PER"], [15, 19, "LOC"]]), ("Odo waved.", [[0, 3, "PER"]])]


def rows(form, opening="", between="\n"):
    """`form` takes the sentence's number, the token's, the word and the tag."""
    blocks = (
        "".join(form(s, t, *row) + "\n" for t, row in enumerate(zip(*pair), 1)) for s, pair in enumerate(PAIRS, 1)
    )
    return opening + between.join(blocks)


def lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


WEBANNO = (
    "#FORMAT=WebAnno TSV 3.3\n#T_SP=some.pos.POS|PosValue\n#T_SP=some.ner.NamedEntity|identifier|value\n\n\n"
    "#Text=Ilsa Varn left Korm \\_\n1-1\t0-4\tIlsa\tN\t*[1]\tPER[1]\t\n1-2\t5-9\tVarn\tN\t*[1]\tPER[1]\t\n"
    "1-3\t10-14\tleft\tV\t_\t_\t\n1-4\t15-19\tKorm\tN\t*\tLOC\t\n1-5\t20-21\t\\_\t_\t_\t_\t\n\n"
    "#Text=Odo 🎉 waved\n2-1\t22-25\tOdo\tN\t*\tPER\t\n2-2\t26-28\t🎉\t_\t_\t_\t\n2-3\t29-34\twaved\tV\t_\t_\t\n"
)
FILES = {
    "label-first.tsv": (rows(lambda s, t, w, tag: f"{tag}\t{w}", "label\ttoken\n"), {}),
    "extra.csv": (rows(lambda s, t, w, tag: f"{s},{w},{tag},seen", "sentence_id,word,tag,Remarks\n", ""), {}),
    "titled.tsv": (rows(lambda s, t, w, tag: f"{w};{tag}", "Our names\n\n```csv\nword;tag\n") + "```\n", {}),
    "named.csv": (
        rows(lambda s, t, w, tag: f"{tag},{s},{w}", "Gold,Line,Wort\n", ""),
        {"token_column": "Wort", "label_column": "Gold", "sentence_column": "Line"},
    ),
    "tabbed.conll": (rows(lambda s, t, w, tag: f"# id {s}a\tdomain=en\n" * (t == 1) + f"{w} _ _ {tag}"), {}),
    "plus.conllup": (rows(lambda s, t, w, tag: "\t".join([str(t), w, *"_" * 8, tag])), {}),
    "few.conllup": (
        rows(lambda s, t, w, tag: f"{t}\t{w}\t{tag}\t_", "# global.columns = ID FORM OWN:NE MISC\n"),
        {"label_column": "OWN:NE"},
    ),
    "misc.conllu": (
        rows(lambda s, t, w, tag: "\t".join([str(t), w, *"_" * 7, f"SpaceAfter=No|name={tag}"])),
        {"label_column": "misc.name"},
    ),
    "hipe.tsv": (
        rows(
            lambda s, t, w, tag: f"{w}\t{tag}\t_\t{'EndOfSentence' if w == '.' else '_'}",
            "TOKEN\tNE-COARSE-LIT\tNE-FINE-LIT\tMISC\n# hipe2022:document_id = a\n",
            "",
        ),
        {},
    ),
    "webanno.tsv": (WEBANNO, {}),
    "pubtator.txt": (
        "7|t|Ilsa Varn left Korm.\n7|a|Odo waved.\n7\t0\t9\tIlsa Varn\tPER\t1\n7\t15\t19\tKorm\tLOC\t2\n"
        "7\t21\t24\tOdo\tPER\t3\n7\tCID\t1\t2\n",
        {},
    ),
    "tokens.json": (json.dumps([{"tokens": words, "ner_tags": tags} for words, tags in PAIRS], indent=1), {}),
    "spacy.json": (json.dumps([[text, {"entities": spans}] for text, spans in TEXTS]), {}),
    "spacy.jsonl": (lines(TEXTS), {}),
    "gliner.json": (
        json.dumps([{"tokenized_text": w, "ner": [[a, b - 1, k] for a, b, k in IOB2.spans(t)]} for w, t in PAIRS]),
        {},
    ),
    "cluener.json": (
        lines({"text": t, "label": {k: {t[a:b]: [[a, b - 1]]} for a, b, k in spans}} for t, spans in TEXTS),
        {},
    ),
    "span-key.json": (
        json.dumps(
            [{"text": t, "entities": [{"name": t[a:b], "span": [a, b], "type": k} for a, b, k in s]} for t, s in TEXTS]
        ),
        {},
    ),
    "never-shown.jsonl": (lines([*({"text": t, "label": s} for t, s in TEXTS), {"text": "Mei sang."}]), {}),
    "slip.jsonl": (
        lines(
            [
                {"text": "🎉 Ilsa Varn left Korm.", "label": [[3, 12, "PER"], [18, 22, "LOC"]]},
                {"text": "🎉 - Odo waved.", "label": [[5, 8, "PER"]]},
            ]
        ),
        {},
    ),
}


def entities(data, **options):
    sentences = DataReader(options).training(KINDS["tagger"], data).sentences
    found = ([*IOB2.spans([tag or "O" for tag in s.labels]), *s.untagged] for s in sentences)
    return [[(" ".join(s.inputs[0][a:b]), kind) for a, b, kind in spans] for s, spans in zip(sentences, found)]


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_and_written_back(name, cli, tmp_path):
    text, options = FILES[name]
    (path := tmp_path / name).write_text(text)
    assert entities(path, **options) == ENTITIES
    model = train(path, C=10, **options)
    assert model.evaluate(path)["f1"] == 1
    model.save(tmp_path / "model")
    written = cli("label", tmp_path / "model", path).out
    path.write_text(written)
    if "predicted" in written or name == "tokens.json":
        options = options | {"label_column": "tags" if name == "tokens.json" else "predicted"}
    assert entities(path, **options)[:2] == ENTITIES


@pytest.mark.parametrize("name", [name for name in FILES if ".json" in name and name != "slip.jsonl"])
def test_memory_takes_what_json_takes(name):
    text, _ = FILES[name]
    assert (
        entities(
            json.loads(text) if text.startswith("[") and name.endswith("n") else map(json.loads, text.splitlines())
        )
        == ENTITIES
    )


@pytest.mark.parametrize(
    ("task", "examples"),
    [
        ("tagger", PAIRS),
        ("tagger", [([{"word": word} for word in words], tags) for words, tags in PAIRS]),
        ("tagger", [([(word, word[0]) for word in words], tags) for words, tags in PAIRS]),
        ("auto", [([[0.0, 1.5], [2.0, 1.0]], ["a", "b"]), {"features": [[0.1, 1.0]], "tags": ["a"]}]),
        ("parser", toys.treebank(3).splitlines()),
        ("dependency", [(["Ada", "sang"], [(2, "nsubj", "N"), (0, "root", "V")])]),
        ("classifier", [([0.0, 1.0], "a"), {"features": [1.0, 0.0], "label": "b"}]),
    ],
)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_json_takes_what_memory_takes(task, examples, suffix, cli, tmp_path):
    (path := tmp_path / f"a.{suffix}").write_text(json.dumps(examples) if suffix == "json" else lines(examples))
    model = train(path, task=task)
    assert model.report == train(examples, task=task).report
    assert model.evaluate(path) == model.evaluate(examples)
    model.save(tmp_path / "model")
    assert cli("label", tmp_path / "model", path).out.count('"predicted"') == len(examples)


def test_columns_for_depths_are_found_and_others_are_not(tmp_path):
    (path := tmp_path / "a.tsv").write_text("Bank\tO\tB-ORG\nof\tO\tI-ORG\nKorm\tB-LOC\tI-ORG\n\nOdo\tB-PER\tO\n")
    assert entities(path) == [[("Korm", "LOC"), ("Bank of Korm", "ORG")], [("Odo", "PER")]]
    path.write_text("the\tB-NP\tO\nKorm\tI-NP\tB-LOC\n")
    assert entities(path) == [[("Korm", "LOC")]]
    path.write_text("the\tO\tO\nKorm\tB-place\tB-LOC\n")
    assert entities(path) == [[("Korm", "LOC")]]


def test_named_columns_may_move_or_lose_their_header(cli, tmp_path):
    (tmp_path / "a.tsv").write_text(FILES["label-first.tsv"][0])
    model = train(tmp_path / "a.tsv", C=10)
    for text in (rows(lambda s, t, w, tag: f"{w}\t{tag}", "token\tlabel\n"), rows(lambda s, t, w, tag: f"{tag}\t{w}")):
        (tmp_path / "b.tsv").write_text(text)
        assert model.evaluate(tmp_path / "b.tsv")["correct"] == 3


def test_a_slip_does_not_hide_how_a_file_counts(tmp_path):
    records = [
        {"text": "🎉 Buy Odo Lamp now", "label": [[7, 14, "X"]]},
        {"text": "🎉 Buy Korm now", "label": [[7, 11, "X"]]},
    ]
    (tmp_path / "a.jsonl").write_text(lines(records))
    assert entities(tmp_path / "a.jsonl") == [[("Odo Lam", "X")], [("Korm", "X")]]


def test_one_mark_of_a_document_changes_nothing(tmp_path):
    (tmp_path / "a.txt").write_text(toys.columns())
    (tmp_path / "b.txt").write_text("-DOCSTART- O\n\n" + toys.columns())
    assert train(tmp_path / "a.txt").report == train(tmp_path / "b.txt").report


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.jsonl", '{"text": null, "label": []}', {}, "a.jsonl:1: text must be a string, got null"),
        ("a.tsv", WEBANNO.replace("5-9", "5-8"), {}, "a.tsv:8: the token is 'Varn', but the text"),
        ("a.tsv", WEBANNO.replace("NamedEntity", "Own"), {}, "label_column must name one feature.*Own.value"),
        ("a.txt", "7|t|Odo waved.\n7\t0\t3\tKim\tPER\n", {}, "a.txt:2: .* quoted as 'Kim'"),
        ("a.json", '{"text": "Odo waved", "label": {"PER": {"Odo": [[0, 1]]}}}', {}, "quoted as 'Odo'"),
        ("a.json", '[{"tokenized_text": ["Odo"], "ner": [[0, 1, "PER"]]}]', {}, "within the 1 tokens"),
        ("a.conllu", FILES["misc.conllu"][0], {"label_column": "misc"}, "label_column misc.name"),
        ("a.tsv", "token\ttag\tner\tnote\nOdo\tN\tB-PER\tx\n", {}, "could be tag or ner"),
        ("a.tsv", "token\ttag\nOdo\tB-PER\n", {"label_column": "gold"}, "the header has only token, tag"),
    ],
)
def test_what_is_refused(name, text, options, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        entities(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("text", "words", "labels"),
    [
        ("word\tpos\tsense\nOdo\tN\ts1\n", ["Odo"], ["s1"]),
        ("Hi\tINTJ\ntext\tPOS\nme\tPRON\n", ["Hi", "text", "me"], ["INTJ", "POS", "PRON"]),
        ("at\tO\n# 5\tB-NUM\n#a=b\tO\n", ["at", "# 5", "#a=b"], ["O", "B-NUM", "O"]),
    ],
)
def test_rows_that_only_look_like_something_else(text, words, labels, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    (sentence,) = DataReader().training(KINDS["tagger"], tmp_path / "a.tsv").sentences
    assert (sentence.inputs, sentence.labels) == ([words], labels)


@pytest.mark.parametrize(
    ("name", "text", "kept", "added"),
    [
        ("a.txt", "7|t|Ilsa Varn left Korm.\n7\t0\t9\tIlsa Varn\tPER\tD42\n7\tCID\t1\t2\n", "D42\n7\tCID", "Korm\tLOC"),
        ("a.tsv", WEBANNO.replace("*[1]", "Q7[1]").replace("*\tLOC", "_\t_"), "Q7[1]\tPER[1]", "\tLOC[1000"),
        ("a.ann", "T4\tPER 0 9\tIlsa Varn\nN1\tReference T4 W:1\tx\n", "N1\tReference T4", "T5\tLOC 15 19"),
        ("a.txt", "Ilsa ?\nVarn ?\nleft ?\nKorm B-PER\n", "Korm B-PER B-PER", "Ilsa ? B-PER"),
        ("a.jsonl", '{"tokens": ["Odo", "waved"], "labels": ["B-LOC", "?"]}', '"tags": ["B-LOC"', '"O"]'),
        ("a.jsonl", '{"text": "Odo waved", "spans": [], "answer": "reject"}', '"gold_answer": "reject"', '"PER"'),
    ],
)
def test_keep_loses_nothing(name, text, kept, added, cli, tmp_path):
    train([{"tokens": words, "gold": tags} for words, tags in PAIRS], label_column="gold", C=10).save(tmp_path / "m")
    (tmp_path / "a.txt").write_text("Ilsa Varn left Korm.")
    (tmp_path / name).write_text(text)
    out = cli("label", tmp_path / "m", tmp_path / name, "--keep").out
    assert kept in out
    assert added in out


def test_a_model_of_spans_tells_columns_from_prose(cli, tmp_path):
    train([{"text": text, "label": spans} for text, spans in TEXTS]).save(tmp_path / "model")
    (tmp_path / "columns.txt").write_text("Odo\tB-LOC\nwaved\t?\n.\tO\n")
    (tmp_path / "prose.txt").write_text("Odo\twaved.\n")
    kept = cli("label", tmp_path / "model", tmp_path / "columns.txt", "--keep").out
    assert [line.split()[-1] for line in kept.splitlines() if line] == ["B-LOC", "O", "O"]
    assert json.loads(cli("label", tmp_path / "model", tmp_path / "prose.txt").out)["entities"][0]["text"] == "Odo"
