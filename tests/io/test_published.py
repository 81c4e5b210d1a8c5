"""The layouts of published corpora, with invented words."""

import json

import numpy as np
import pytest

import structeg
from structeg.estimators import ChainTagger
from structeg.text.tags import guess_tagging

SENTENCES = [
    "Nia/B-PER Holt/I-PER sails/O to/O Port/B-LOC Ash/I-LOC ./O",
    "Ivo/B-PER Kerr/I-PER sings/O in/O Dunmore/B-LOC now/O",
]
ROWS = [[(s, t, *pair.split("/")) for t, pair in enumerate(line.split(), 1)] for s, line in enumerate(SENTENCES, 1)]
BRACKETS = {"Nia": "(PER*", "Ivo": "(PER*", "Port": "(LOC*", "Dunmore": "(LOC)"}
TREES = "".join(
    f"1\t{who}\t_\t_\tNNP\tCase=Nom\t2\tnsubj:pass\t_\t_\n2\t{did}\t_\t_\tVBZ\t_\t0\troot\t_\t_\n\n"
    for who, did in (("Nia", "sails"), ("Ivo", "sings"))
)


def table(row, before="", between="\n"):
    return between.join(before + "".join(row(*cells) + "\n" for cells in rows) for rows in ROWS)


def fit(path, text, **options):
    path.write_text(text)
    model = structeg.fit(path, C=10, enable_progress_bar=False, **options)
    model.save(path.parent / "model")
    return model


LAYOUTS = {
    "bare.tsv": (table(lambda s, t, word, tag: f"{word}\t{tag[-3:]}"), {}),
    "suffixes.tsv": (table(lambda s, t, word, tag: f"{word}\t{'-' if tag == 'O' else tag[2:] + '_' + tag[0]}"), {}),
    "dash.tsv": (table(lambda s, t, word, tag: f"{word}\t{'-' if tag == 'O' else tag}"), {}),
    "first.csv": (
        "Sentence #,Word,Tag\n" + table(lambda s, t, word, tag: f"{f'S{s}' * (t == 1)},{word},{tag}", between=""),
        {},
    ),
    "all.tsv": (table(lambda s, t, word, tag: f"{s}\t{word}\t{tag}", between=""), {"sentence_column": 1}),
    "comments.tsv": (
        table(lambda s, t, word, tag: f"{t}\t{word}\t{tag}\tO", before="#\tsource\t[day]\tx\n"),
        {"token_column": 2, "label_column": 3},
    ),
    "a.v4_gold_conll": (
        "#begin document (a); part 000\n"
        + table(
            lambda s, t, word, tag: (
                f"a  0  {t}  {word}  X * - - - -  {BRACKETS.get(word, '*)' if tag[0] == 'I' else '*')}{' *' * s} -"
            )
        )
        + "\n#end document\n",
        {},
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_entities_and_is_written_back(name, cli, tmp_path):
    text, options = LAYOUTS[name]
    scores = fit(path := tmp_path / name, text, **options).evaluate(path)
    assert [scores[key] for key in ("sentences", "tokens", "gold", "f1")] == [2, 13, 4, 1]
    written = cli("label", tmp_path / "model", path).out
    if "conll" in name:
        assert written == text
    else:
        separator, place = ("," if "csv" in name else "\t"), options.get("label_column", 0) - 1
        pairs = [(a, b) for a, b in zip(text.splitlines(), written.splitlines(), strict=True) if a != b]
        assert sum(b == a + separator + a.split(separator)[place] for a, b in pairs) == 13


@pytest.mark.parametrize("gap", ["", ",,", "  "])
def test_an_empty_row_inside_a_numbered_sentence_is_named(gap, tmp_path, caplog):
    text = "# source: a\n# date: b\n" + LAYOUTS["first.csv"][0]
    path = tmp_path / "a.csv"
    assert fit(path, text.replace("S2", f"{gap}\nS2")).evaluate(path)["sentences"] == 2
    assert "empty row" not in caplog.text
    fit(path, text.replace(",sails", f"{gap}\n,sails"))
    assert f"{path}:7: an empty row divides" in caplog.text


def test_numbered_sentences_are_not_read_as_one(tmp_path):
    with pytest.raises(structeg.InputError, match="sentence_column"):
        fit(tmp_path / "a.tsv", LAYOUTS["all.tsv"][0], token_column=2)
    rows = "".join(f"{n // 5},w,O\n{n // 5},Nia,B-PER\n" for n in range(11_000))
    assert fit(tmp_path / "a.csv", "sentence_id,word,tag\n" + rows).evaluate(tmp_path / "a.csv")["sentences"] == 2200


@pytest.mark.parametrize(
    ("tags", "scheme"),
    [
        ("I--------- U--------- U--------- L-------- N------P4I", None),
        ("I-a N-s V-p A-s B-x D-s N-p", None),
        ("N V O N N , O", None),
        ("O COMMA O O PERIOD O COMMA O", None),
        ("O PER PER O O LOC", "bare"),
        ("PER-B PER-E O LOC-S PER-B PER-I PER-E", "BIOES"),
    ],
)
def test_the_guess(tags, scheme):
    assert guess_tagging([tags.split()]).scheme == scheme


def test_the_scheme_can_be_named_and_fit_says_what_it_read(cli, tmp_path, capsys):
    model = fit(path := tmp_path / "a.tsv", LAYOUTS["bare.tsv"][0], scheme="none")
    assert sum(row["gold"] for row in model.evaluate(path)["types"].values()) == 7
    assert "scheme none" in cli("evaluate", tmp_path / "model", path, "--scheme", "bare", status=1).err
    with pytest.raises(structeg.InputError, match="no label is a tag of IOB2"):
        structeg.fit(path, scheme="iob2")
    structeg.fit(path)
    assert f"{path}: 2 sentences, 13 tokens; scheme bare; 2 types: LOC, PER\n" in capsys.readouterr().out


def test_empty_tokens_get_one_warning(tmp_path, caplog):
    fit(tmp_path / "a.tsv", table(lambda s, t, word, tag: f"{word}\t{tag}" + "\n\tO" * (t == 3)))
    assert [m for m in caplog.messages if "empty" in m] == [
        f"{tmp_path / 'a.tsv'}:4: rows with an empty token are left out (2 in all)"
    ]


@pytest.mark.parametrize("name", ["a.psd", "a.ptb"])
def test_leaves_that_are_no_words(name, tmp_path):
    text = "( (CODE <P_1>))\n( (IP (NP-SBJ *pro*) (VBD said) (CP (C 0) (NP *T*-1) (NUM 0) (CODE x)))\n (ID A,.1))\n"
    assert fit(tmp_path / name, text, task="parser").evaluate(tmp_path / name)["tokens"] == 2


def test_no_features_is_a_label(tmp_path):
    assert fit(tmp_path / "a.conllu", TREES, label_column="feats").labels == ["Case=Nom", "_"]


def test_dependencies(cli, tmp_path, caplog):
    fit(path := tmp_path / "a.conll", TREES, task="dependency")
    assert "no parts of speech" in caplog.text
    caplog.clear()
    model = fit(path, TREES, task="dependency", label_column="xpos")
    assert "no parts of speech" not in caplog.text
    assert cli("label", tmp_path / "model", path).out == TREES
    assert model.predict([["Nia"]]) == [[(0, "root")]]
    for parse in model.predict([["sails", "sings", "sails"]]) + [p for p, _ in model.nbest([["Nia", "sails"]], 2)[0]]:
        assert all((head == 0) == (relation == "root") for head, relation in parse)
    path.write_text(TREES.replace(":pass", ""))
    assert [model.evaluate(path)[key] for key in ("las", "strict_las")] == [1, 0.5]


@pytest.mark.parametrize("options", [{"tol": 1e-8}, {"optimizer": "AdamW", "max_epochs": 1, "batch_size": 3}])
def test_a_sequence_of_weight_two_counts_twice(options, cli, tmp_path):
    first, second = "A\tx\ty\nB\ty\n\n", "B\tx\n\n"
    weighted = fit(path := tmp_path / "a.crfsuite", text := f"@weight:2.0\n{first}{second}", objective="log", **options)
    assert cli("label", tmp_path / "model", path).out.splitlines()[0] == text.splitlines()[0]
    twice = fit(path, first + first + second, objective="log", **options)
    assert weighted.labels == ["A", "B"]
    assert weighted.report.primal == pytest.approx(twice.report.primal, rel=1e-4)


def test_lists_of_numbers_are_attributes():
    y = [["A", "B"]]
    listed = ChainTagger().fit([[{"v": [0.5, -1]}, {"v": np.array([2.0, 1.0])}]], y)
    named = ChainTagger().fit([[{"v:0": 0.5, "v:1": -1}, {"v:0": 2.0, "v:1": 1.0}]], y)
    assert listed.state_features_ == named.state_features_


@pytest.mark.parametrize("y", [[0, 1, 0], ["a", "b", "a"]])
def test_a_matrix_with_flat_labels_names_the_fix(y):
    with pytest.raises(structeg.InputError, match="LinearClassifier"):
        ChainTagger().fit(np.eye(3), y)


def test_gold_tags_outlast_two_labellings(cli, tmp_path):
    fit(path := tmp_path / "a.jsonl", '{"tokens": ["Nia"], "tags": ["B-PER"]}\n')
    path.write_text('{"tokens": ["Nia"], "tags": ["B-LOC"]}\n')
    for _ in range(2):
        path.write_text(cli("label", tmp_path / "model", path).out)
    assert json.loads(path.read_text()) == {"tokens": ["Nia"], "tags": ["B-PER"], "gold_tags": ["B-LOC"]}
