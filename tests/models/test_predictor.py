"""What a trained model offers to Python."""

import collections
import json
import pickle
import re
from html.parser import HTMLParser

import pytest

import structeg
from structeg import InputError
from structeg.text.tags import Tagging
from tests import toys

INPUTS = dict.fromkeys(toys.CORPORA, ("Ada", "saw", "Mei")) | {"classifier": {"1": 0.3, "2": 0.2}}
TINY_TREES = ["(A (B (X a) (X b)) (X a))", "(A (X b) (B (X a) (X b)))", "(B (X a) (A (X a) (X a)))"]
HOSTILE = "<script>alert(1)</script>", '"><img src=x>', "&amp;"


def fit(*data, **options):
    return structeg.fit(*data, enable_progress_bar=False, **options)


@pytest.fixture(scope="module")
def tagger():
    return fit("sample:train", "sample:dev")


@pytest.mark.parametrize("kind", toys.CORPORA)
def test_it_saves_pickles_and_shows_itself(kind, runs, tmp_path):
    model = structeg.load(runs(kind)[0] / "model")
    model.save(tmp_path)
    for other in (structeg.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert (other.report, other.labels) == (model.report, model.labels)
        assert other.nbest([INPUTS[kind]], 2) == model.nbest([INPUTS[kind]], 2)
    assert model.report.primal == json.loads((runs(kind)[0] / "report.json").read_text())["primal"]
    for shown in (repr(model), model._repr_html_()):
        assert f"converged after {model.report.passes} passes" in shown
    assert model.predict([]) == model.marginals([]) == model.nbest([], 1) == []


def constituents(text):
    """(first word, one past the last, label), without the wrapper and the parts of speech."""
    found, begun, words = set(), [], 0
    for tagged, label in re.findall(r"(\([^\s()]+ [^\s()]+\))|\(([^\s()]*)|\)", text.replace("( ", "(TOP ", 1)):
        if tagged:
            words += 1
        elif label:
            begun.append((words, label))
        else:
            begin, label = begun.pop()
            found |= {(begin, words, label)} if label != "TOP" else set()
    return found


PARTS = {
    "tagger": enumerate,
    "dependency": lambda arcs: enumerate(head for head, _ in arcs),
    "classifier": lambda label: [label],
    "parser": constituents,
    "wcfg": constituents,
}


@pytest.mark.parametrize("kind", toys.CORPORA)
def test_marginals_add_up_the_whole_nbest_list(kind, tmp_path):
    is_tree = PARTS[kind] is constituents
    model = fit(TINY_TREES if is_tree else toys.write(kind, tmp_path), task=kind, objective="log", C=0.01)
    sentence = ["a", "b", "a"] if is_tree else INPUTS[kind]
    (ranked,), (marginals,) = model.nbest([sentence], 1000), model.marginals([sentence])
    predictions, probabilities = zip(*ranked)
    assert predictions[0] == model.predict([sentence])[0]
    assert 1 < len(set(map(str, predictions))) == len(ranked)
    assert list(probabilities) == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    totals = collections.Counter()
    for prediction, probability in ranked:
        totals.update(dict.fromkeys(PARTS[kind](prediction), probability))
    if isinstance(marginals, list):
        marginals = {(t, key): p for t, token in enumerate(marginals) for key, p in token.items()}
    assert {part: p for part, p in marginals.items() if p} == pytest.approx(totals)


def test_entities_count_characters_or_tokens(tagger):
    text = "😀  Ada Marsh moved to\r\nLeeds."
    words = ["Ada", "Marsh", "moved", "to", "Leeds", "."]
    in_text, in_tokens, none = tagger.entities([text, words, ""])
    assert [(text[e.start : e.end], e.label) for e in in_text][-2:] == [("Ada Marsh", "PER"), ("Leeds", "LOC")]
    assert [entity[:4] for entity in in_tokens] == [("Ada Marsh", "PER", 0, 2), ("Leeds", "LOC", 4, 5)]
    assert none == []
    having = [p for tags, p in tagger.nbest([words], 1000)[0] if (0, 2, "PER") in Tagging("IOB2").spans(tags)]
    assert in_tokens[0].confidence == pytest.approx(sum(having), abs=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.entities("Ada sings"), "takes a list of sentences"),
        (lambda model: model.predict([["Ada"], "Ada sings"]), r"example 2 \(index 1\): a sentence must be a list"),
        (lambda model: model.marginals([[1]]), "each token as a string"),
        (lambda model: model.nbest([["Ada"]], 0), "n must be"),
        (lambda model: model.nbest([["Ada"]], 1001), "n must be at most"),
        (lambda model: model.evaluate("sample:dev", html=True), "html must be the path"),
        (lambda model: model.evaluate("sample:dev", columns=2), "no option columns"),
    ],
)
def test_bad_input(call, message, tagger):
    with pytest.raises(InputError, match=message):
        call(tagger)


MISTAKEN = [  # The model finds Ada Marsh as PER and Leeds as LOC.
    (["Ada", "Marsh", "moved", "to", "Leeds", "."], ["B-PER", "I-PER", "O", "O", "B-ORG", "O"]),
    (["Ada", "Marsh", "moved", "to", "Leeds", "."], ["B-PER", "O", "B-ORG", "O", "O", "O"]),
]


def test_mistakes_are_sorted_by_their_cause(tagger, cli, tmp_path):
    result = tagger.evaluate(MISTAKEN, errors=True, confusion=True)
    assert [(e["line"], e["error"], e["gold_context"], e["predicted_context"]) for e in result["errors"]] == [
        (1, "wrong type", "Ada Marsh moved to [Leeds]ORG .", "Ada Marsh moved to [Leeds]LOC ."),
        (2, "wrong boundary", "[Ada]PER Marsh moved to Leeds .", "[Ada Marsh]PER moved to Leeds ."),
        (2, "missed", "Ada Marsh [moved]ORG to Leeds .", "Ada Marsh moved to Leeds ."),
        (2, "spurious", "Ada Marsh moved to Leeds .", "Ada Marsh moved to [Leeds]LOC ."),
    ]
    assert {kind: {name: n for name, n in row.items() if n} for kind, row in result["confusion"].items()} == {
        "LOC": {"spurious": 1},
        "ORG": {"wrong type": 1, "missed": 1, "taken for": {"LOC": 1}},
        "PER": {"correct": 1, "wrong boundary": 1},
    }
    tagger.save(tmp_path)
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"tokens": a, "tags": b}) for a, b in MISTAKEN))
    for error in result["errors"]:
        error["place"] = f"{path}:{error['line']}"
    assert json.loads(cli("evaluate", tmp_path, path, "--errors", "--confusion", "--json").out) == result
    out = cli("evaluate", tmp_path, path, "--errors", "--confusion").out
    assert "a.jsonl:2: missed\n  gold       Ada Marsh [moved]ORG" in out
    assert re.search(r"ORG +0 +1 +0 +1 +0 +LOC 1", out)


def test_the_confusion_table_adds_up_to_the_scores(tagger):
    result = tagger.evaluate("sample:test", confusion=True)
    for kind, row in result["confusion"].items():
        assert (
            sum(row[name] for name in ("correct", "wrong type", "wrong boundary", "missed"))
            == result["types"][kind]["gold"]
        )
    assert sum(row["correct"] for row in result["confusion"].values()) == result["correct"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= set(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_html(tmp_path):
    tags = [f"B-{text}" for text in HOSTILE]
    model = fit([(HOSTILE, tags)])
    model.evaluate([(HOSTILE, tags[1:] + tags[:1])], html=tmp_path / "page.html")
    for page in (Page((tmp_path / "page.html").read_text()), Page(model._repr_html_())):
        assert not page.tags & {"script", "img", "link"}
        assert not page.attributes & {"src", "href"}
        assert all(text in page.text for text in HOSTILE)


def test_only_a_tagger_has_entities_and_mistakes(runs):
    folder, _, dev = runs("classifier")
    model = structeg.load(folder / "model")
    with pytest.raises(InputError, match="only a tagger has entities"):
        model.entities([{"1": 1}])
    with pytest.raises(InputError, match="are for taggers"):
        model.evaluate(dev, errors=True)
