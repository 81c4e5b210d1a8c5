import re

import pytest

from structeg.io.formats.treebank import TreeFormat
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Purpose
from structeg.text.metrics import COLLINS, Parameters, score_trees
from structeg.text.trees import binarised, restored


def sentences(path):
    return list(TreeFormat(Lines(path), Layout(), Purpose.SCORE).read())


@pytest.fixture
def tree_of(tmp_path):
    def tree_of(text):
        (tmp_path / "tree").write_text(text)
        return sentences(tmp_path / "tree")[0].tree

    return tree_of


def round_trip(tree):
    spans = binarised(tree.spans(), len(tree.words))
    assert len(spans) == 2 * len(tree.words) - 1
    return restored(tree.words, tree.tags, spans, tree.root)


def test_cleaning(tree_of):
    tree = tree_of("(ROOT (S (NP-SBJ-1 (-NONE- *))\n (VP=2 (VB go) (PRN (-LRB- -LRB-)))))")
    assert str(tree) == "(ROOT (S (VP (VB go) (PRN (-LRB- -LRB-)))))"


@pytest.mark.parametrize(
    "text",
    [
        "(TOP (PU x))",
        "(PU x)",
        "( (A (X a)) (B (X b)))",
        f"(S{' (X a)' * 1500})",
        "(A (X a) " * 3000 + "(X a)" + ")" * 3000,
    ],
    ids=len,
)
def test_odd_trees_survive_binarising(tree_of, text):
    assert str(round_trip(tree_of(text))) == text


@pytest.mark.parametrize("split", ["train", "dev", "test"])
def test_every_tree_of_craft_survives(data, split, tmp_path):
    found, written = sentences(data / f"craft/{split}.ptb"), (data / f"craft/{split}.ptb").read_text().splitlines()
    for sentence, line in zip(found, filter(None, written), strict=True):
        assert str(round_trip(sentence.source)).replace(" ", "") == line.replace(" ", "")
        assert round_trip(sentence.tree) == sentence.tree


def test_evalbs_own_example(data, tree_of):
    """Its result leaves out the pairs that it skips or finds to differ in their words."""
    rows = re.findall(r"^ +\d+ +\d+ +(\d) ", (data / "evalb/sample.rsl").read_text(), re.MULTILINE)
    gold, test = (
        [
            tree_of(f"( {line})")
            for line, status in zip((data / "evalb" / name).read_text().splitlines(), rows)
            if status == "0"
        ]
        for name in ("sample.gld", "sample.tst")
    )
    gold, test = (
        [tree._replace(brackets=[b for b in tree.brackets if b[2] != "TOP"]) for tree in trees]
        for trees in (gold, test)
    )
    scores = score_trees(gold, test, Parameters(COLLINS.deleted - {"."}, {"TT": "T"}))
    assert [round(100 * scores[key], 2) for key in ("recall", "precision", "f1", "exact_match")] == [
        87.76,
        90.53,
        89.12,
        52.94,
    ]
    assert (
        set(re.findall(r"^DELETE_LABEL (\S+)", (data / "evalb/COLLINS.prm").read_text(), re.MULTILINE))
        == COLLINS.deleted
    )


def test_punctuation_the_wrapper_and_particles_do_not_count(tree_of):
    gold, test = (
        tree_of("( (S (VP (VB go) (PRT (RP up))) (. .)))"),
        tree_of("(TOP (S (VP (VB go) (ADVP (RP up) (NN .)))))"),
    )
    assert (score_trees([gold], [test])["correct"], score_trees([gold], [test])["f1"]) == (3, 1)
