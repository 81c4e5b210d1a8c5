import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from structeg.text.offsets import COUNTINGS
from structeg.text.sentences import passages
from structeg.text.tokens import Cutting

pytestmark = pytest.mark.quick
TEXTS = st.text(st.sampled_from("aA9 .'’-\r\n\t😀\u0301\u200b\u200d北カ。\"") | st.characters(), max_size=40)


def words(text, cutting=Cutting()):  # noqa: B008
    return [token.text for token in cutting.tokens(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ada's 3.5kg (net), can't.", "Ada 's 3.5kg ( net ) , can't ."),
        ("北京のホテルです。", "北 京 の ホ テ ル で す 。"),
        ("ที่นี่", "ที่ นี่"),
        ("cafe\u0301\u00a0👩‍👩‍👧!\u200b", "cafe\u0301 👩‍👩‍👧 !"),
    ],
)
def test_tokens_follow_unicode(text, expected):
    assert words(text) == expected.split()


def test_a_corpus_teaches_its_own_way_to_cut():
    corpus = ["Mr. Lee 's Rome-based firm did n't win 6-4 in the U.S. .", "l' eau #one 北京 很 大", "no ."]
    cutting = Cutting.learn(line.split() for line in corpus)
    text = "Mr. Ng’s Oslo-born aide isn't up 3-1, l'an #two 北京大 no."
    assert " ".join(words(text, cutting)) == "Mr. Ng 's Oslo-born aide is n't up 3-1 , l' an #two 北京 大 no ."
    assert words("Ng's a-b", Cutting.learn([["Lee's", "a", "-", "b"]])) == ["Ng's", "a", "-", "b"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Lee saw the U.S. Navy. ", '"Why?" she asked! ', "It was 3.5 m, e.g. tall."],
        ["他来了。", "「好！」", "她走了"],
        [
            "A Title\r\n",
            "This line was wrapped by an editor just before Ada\r\nMarsh, and\r\ngoes on\r\n\r\n",
            "and ends",
        ],
    ],
)
def test_sentences(sentences):
    found = passages("".join(sentences).splitlines(keepends=True), Cutting())
    assert [passage.text for passage in found] == [sentence.strip() for sentence in sentences]


def test_text_without_punctuation_is_cut():
    assert [len(passage.tokens) for passage in passages(["字" * 1200], Cutting())] == [500, 500, 200]


@given(TEXTS)
@settings(derandomize=True, database=None, deadline=None)
def test_passages_lose_nothing_and_point_at_their_text(text):
    found = list(passages([text], Cutting()))
    assert text.startswith("".join(passage.gap + passage.text for passage in found))
    tokens = [token for passage in found for token in passage.tokens]
    assert all(text[token.start : token.end] == token.text for token in tokens)
    assert [c for token in tokens for c in token.text if c.isalnum()] == [c for c in text if c.isalnum()]


@given(TEXTS, st.sampled_from(list(COUNTINGS.values())))
@settings(derandomize=True, database=None, deadline=None)
def test_countings_agree_with_the_encodings(text, counting):
    places = [n for n in range(len(text) + 1) if text[max(n - 1, 0) : n + 1] != "\r\n" or not n]
    prefixes = [text[:n].replace("\r\n", "\n") if counting.lf else text[:n] for n in places]
    expected = [len(p.encode("utf-16-le", "surrogatepass")) // 2 if counting.utf16 else len(p) for p in prefixes]
    assert counting.counted(text, places) == expected
    assert counting.indices(text, expected) == places
