import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score

from structeg.text.metrics import score_tags
from structeg.text.tags import Tagging, guess_tagging

SPELLINGS = {
    "IOB2": "B-X I-X I-X B-X O B-Y",
    "IOB1": "I-X I-X I-X B-X O I-Y",
    "IOE2": "I-X I-X E-X E-X O E-Y",
    "IOE1": "I-X I-X E-X I-X O I-Y",
    "BIOES": "B-X I-X E-X S-X O S-Y",
    "BILOU": "B-X I-X L-X U-X O U-Y",
    "BMES": "B-X M-X E-X S-X O S-Y",
}


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_a_scheme_is_recognised_read_and_written(scheme):
    tags = SPELLINGS[scheme].split()
    tagging = guess_tagging([tags])
    assert tagging.scheme == scheme
    assert tagging.spans(tags) == [(0, 3, "X"), (3, 4, "X"), (5, 6, "Y")]
    assert tagging.convert(SPELLINGS["BIOES"].split()) == tags


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_the_legal_moves_allow_exactly_what_the_scheme_writes(scheme):
    tagging, labels = (
        Tagging(scheme),
        sorted({*SPELLINGS[scheme].split(), *SPELLINGS[scheme].replace("X", "Y").split()}),
    )
    for tags in itertools.product(labels, repeat=3):
        assert all(itertools.starmap(tagging.allows, itertools.pairwise(["O", *tags, "O"]))) == (
            tagging.convert(tags) == list(tags)
        )


def test_unusual_labels():
    assert guess_tagging([["B", "I", "O"]]).spans(["B", "I", "B"]) == [(0, 2, ""), (2, 3, "")]
    tags = ["B-creative-work", "I-creative-work", "YEAR"]
    assert guess_tagging([tags]).spans(tags) == [(0, 2, "creative-work"), (2, 3, "YEAR")]
    assert guess_tagging([["NOUN", "SYM", "INTJ"]]).scheme is None


def test_strict_mode_does_not_forgive_a_missing_b():
    scores = [score_tags([["B-X", "I-X"]], [["I-X", "I-X"]], Tagging("IOB2"), strict)["f1"] for strict in (False, True)]
    assert scores == [1, 0]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(*[st.sampled_from(["O", "B-X", "I-X", "B-Y", "I-Y"])] * 2), min_size=1), min_size=1))
def test_f1_is_seqevals(sentences):
    gold, predicted = ([[pair[side] for pair in pairs] for pairs in sentences] for side in (0, 1))
    assert score_tags(gold, predicted, Tagging("IOB2"))["f1"] == pytest.approx(f1_score(gold, predicted))


def test_conllevals_own_example(data):
    blocks = [
        [row.split() for row in block.splitlines()]
        for block in (data / "conlleval/output.txt").read_text().split("\n\n")
    ]
    scores = score_tags(*([[row[column] for row in rows] for rows in blocks] for column in (-2, -1)), Tagging("IOB2"))
    assert [round(100 * scores[key], 2) for key in ("precision", "recall", "f1")] == [68.83, 80.83, 74.35]


@pytest.mark.parametrize("tags", ["PER PER - - - LOC LOC", "PER_B PER_I O O YEAR", "PER_B - - LOC_B"])
def test_other_spellings_of_two_chunks(tags):
    assert len(guess_tagging([tags.split()] * 3).spans(tags.split())) == 2
