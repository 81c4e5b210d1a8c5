"""Parsers on text as it is written."""

import io
import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from udtools import udeval

import structeg
from structeg.errors import InputError
from structeg.text.splitting import expanded, paragraphs, rule_of
from tests import toys

train = partial(structeg.fit, enable_progress_bar=False)


def treebank(count, seed=0):
    """In this language "near the" is written "nth", and a full stop follows its word at once."""
    blocks = []
    for number, block in enumerate(toys.conllu(count, seed).strip().split("\n\n")):
        rows = [line.split("\t") for line in block.split("\n")]
        rows[-2][-1] = "SpaceAfter=No"
        lines = []
        for row, following in itertools.pairwise([*rows, [0, ""]]):
            if (row[1], following[1]) == ("near", "the"):
                lines.append([f"{row[0]}-{following[0]}", "nth", *"_" * 8])
            lines.append(row)
        text = " ".join(row[1] for row in rows).replace(" .", ".").replace("near the", "nth")
        blocks.append(f"# sent_id = {number}\n# text = {text}\n" + "".join("\t".join(row) + "\n" for row in lines))
    return "\n".join(blocks) + "\n"


def texts_of(conllu):
    return [line[9:] for line in conllu.splitlines() if line.startswith("# text = ")]


def scores(gold, found):
    return udeval.evaluate(*(udeval.load_conllu(io.StringIO(text), "a", {}) for text in (gold, found)))


def assert_valid(conllu, tmp_path):
    (tmp_path / "out.conllu").write_text(conllu)
    command = [sys.executable, "-m", "udtools.cli", "--lang", "ud", "--level", "2", tmp_path / "out.conllu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "PASSED" in done.stderr, done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    (folder / "a.conllu").write_text(treebank(80))
    train(folder / "a.conllu", config="dependency").save(folder / "model")
    return folder


def test_sentences_and_multiword_tokens_are_learned(folder, cli, tmp_path):
    gold = treebank(20, seed=1)
    text = " ".join(texts_of(gold))
    found, empty = structeg.load(folder / "model").parse([text, " \n"])
    assert (scores(gold, found)["Sentences"].f1, scores(gold, found)["Words"].f1, empty) == (1, 1, "")
    assert scores(gold, found)["LAS"].f1 > 0.95
    (tmp_path / "1.txt").write_text(text)
    assert cli("label", folder / "model", tmp_path / "1.txt", "--format", "raw").out == found
    assert structeg.load(folder / "model").evaluate(folder / "a.conllu")["upos"] == 1


@pytest.mark.parametrize("has_text", [True, False])
def test_any_text_gives_valid_conllu(folder, has_text, tmp_path):
    (tmp_path / "a.conllu").write_text(toys.conllu())
    parser = structeg.load(folder / "model") if has_text else train(tmp_path / "a.conllu", config="dependency")
    texts = ["Ada’s cafe\u0301\tsaw\x00 nth #_ dog.Mei\u00a0🎉 雾桥\r\n\r\n  “nth”", "dog " * 600]
    found = "".join(parser.parse(texts))
    assert_valid(found, tmp_path)
    assert "".join("".join(texts_of(found)).split()) == "Ada’scafésawnth#_dog.Mei🎉雾桥“nth”" + "dog" * 600


def test_a_constituency_parser_gives_a_tree_for_each_sentence():
    parser = train(toys.treebank().splitlines(), config="parser")
    words = [["Ada", "saw", "the", "dog", "."], ["Mei", "fed", "(", "Omar", ")", "."]]
    assert parser.parse(["Ada saw the dog. Mei fed (Omar)."])[0].splitlines() == parser.predict(words)
    with pytest.raises(InputError, match="predict takes tokens"):
        parser.parse(words)


@pytest.mark.parametrize("task", ["dependency", "parser"])
def test_a_released_parser_splits_by_the_rules(task):
    version = "v1" if task == "parser" else "v2"
    (found,) = structeg.load(Path(__file__).parent / f"released/{version}/{task}/model").parse(
        ["Ada saw Mei. Omar fed."]
    )
    assert len(texts_of(found) or found.splitlines()) == 2


@pytest.mark.parametrize(
    ("form", "words", "other", "expected"),
    [
        ("don't", ["do", "n't"], "ISN'T", ("IS", "N'T")),
        ("du", ["de", "le"], "Du", ("De", "le")),
        ("zum", ["zu", "dem"], "ab", ("ab",)),
    ],
)
def test_a_rule_serves_other_tokens(form, words, other, expected):
    assert expanded(other, rule_of(form, words, True), True)[0].words == expected


def test_only_wrapped_lines_are_joined():
    line = "word " * 14
    assert len(list(paragraphs([line, line, "end", "", "A title", "Another"]))) == 3


@pytest.mark.skipif("STRUCTEG_DATA" not in os.environ, reason="needs the corpora")
@pytest.mark.slow
def test_a_real_treebank(tmp_path):
    train_text, gold = (
        "\n\n".join(Path(os.environ["STRUCTEG_DATA"], f"ud_en_ewt/{split}.conllu").read_text().split("\n\n")[:count])
        + "\n\n"
        for split, count in (("dev", 400), ("test", 100))
    )
    (tmp_path / "a.conllu").write_text(train_text)
    (found,) = train(tmp_path / "a.conllu", config="dependency", tol=0.2).parse([" ".join(texts_of(gold))])
    assert scores(gold, found)["Words"].f1 > 0.96
    assert_valid(found, tmp_path)


def test_a_parser_takes_prefixes_off_new_stems(train, tmp_path):
    def sentence(form, *words):
        rows = [f"{n}\t{word}\t_\tX\t_\t_\t{n - 1}\tdep\t_\t_" for n, word in enumerate(["Ada", *words], 1)]
        rows[1:1] = [f"2-{len(words) + 1}\t{form}" + "\t_" * 8] * (len(words) > 1)
        return "\n".join([f"# text = Ada {form}", *rows]) + "\n\n"

    def tokens(stem):
        return [
            (stem, stem),
            (f"Ba{stem}", "Ba", stem),
            (f"vu{stem}", "vu", "ha_", stem),
            (f"weba{stem}ko", "we", "ba", stem, "ko"),
        ]

    *stems, new = ["".join(letters) for letters in itertools.product("dmnrst", "aiu", "lpz")]
    (tmp_path / "a.conllu").write_text("".join(sentence(*token) for stem in stems for token in tokens(stem)))
    train(tmp_path / "a.conllu", task="dependency").save(tmp_path / "model")
    for form, *words in tokens(new):
        rows = structeg.load(tmp_path / "model").parse([f"Ada {form}"])[0].splitlines()
        assert [row.split("\t")[1] for row in rows if row.partition("\t")[0].isdecimal()] == ["Ada", *words]
