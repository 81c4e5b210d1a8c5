"""A text is cut only where the training data would be."""

import json
import random

import pytest

import structeg
from structeg import InputError
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS

pytestmark = pytest.mark.quick


def name(generator):
    return "".join(generator.choice("bdkmrst") + generator.choice("aeiou") for _ in range(3)).title()


def records(count, seed, between):
    """Each has an address of two parts, with `between` them, and then a line that is no part of it."""
    generator = random.Random(seed)
    for _ in range(count):
        address = f"{generator.randint(1, 99)} {name(generator)}{between}{name(generator)}"
        yield {"text": f"Dear Sir. Send to:\n{address}\n{name(generator)}", "label": [[19, 19 + len(address), "TO"]]}


@pytest.mark.parametrize("between", ["\n", "\r\n", "\n\n", ". ", " Ave. ", " Ave.\n", "! "], ids=repr)
@pytest.mark.parametrize("task", ["tagger", "nested"])
def test_fit_evaluate_and_entities_agree(between, task, train, cli, tmp_path):
    train(records(30, 0, between), task=task, C=1.0).save(tmp_path / "model")
    model, new = structeg.load(tmp_path / "model"), list(records(10, 1, between))
    assert model.evaluate(new)["f1"] == 1
    found = model.entities([record["text"] for record in new])
    assert [[[entity.start, entity.end, entity.label] for entity in own] for own in found] == [r["label"] for r in new]
    (tmp_path / "new.txt").write_bytes(new[0]["text"].encode())
    lines = cli("label", tmp_path / "model", tmp_path / "new.txt", "--format", "raw").out.splitlines()
    assert [entity["text"] for line in lines for entity in json.loads(line)["entities"]] == [found[0][0].text]


@pytest.mark.parametrize(
    ("between", "cut", "sentences"),
    [(" ", None, 4), (" Ave. ", None, 4), ("\n", None, 2), (". ", None, 3), (" ", "never", 1), ("\n", "sentences", 4)],
)
def test_only_the_cuts_that_spans_cross_are_given_up(between, cut, sentences, caplog):
    found = DataReader({"cut": cut}).training(KINDS["tagger"], records(20, 0, between)).sentences
    assert len(found) == 20 * sentences
    assert ("spans run over line breaks" in caplog.text) == (between == "\n" and cut is None)
    assert [sentence.line for sentence in found[::sentences]] == list(range(1, 21))


def test_a_whole_record_shows_the_model_its_line_breaks(train):
    def lists(count, seed):
        """Only the line breaks tell where an item ends."""
        generator = random.Random(seed)
        for _ in range(count):
            items = [" ".join(name(generator) for _ in range(generator.randint(1, 3))) for _ in range(4)]
            text = "\n".join(items)
            yield {"text": text, "label": [[text.index(item), text.index(item) + len(item), "ITEM"] for item in items]}

    scores = train(lists(40, 0), cut="never").evaluate(lists(20, 1))
    assert (scores["sentences"], scores["f1"]) == (20, 1)
    with pytest.raises(InputError, match="cut must be one of auto, sentences, lines, never"):
        train(lists(1, 0), cut="whole")


def test_a_span_past_the_500th_token_of_a_line(train):
    text = "la " * 499 + "Ilsa Varn"
    model = train([{"text": text, "label": [[1497, 1506, "PER"]]}], C=1.0)
    assert [entity.text for entity in model.entities([text])[0]] == ["Ilsa Varn"]


def test_tokenised_data_teaches_the_stops_inside_its_entities(train):
    words = ["We", "saw", "Ste", ".", "Marie", "."]
    model = train([(words, ["O", "O", "B-LOC", "I-LOC", "I-LOC", "O"])], C=1.0)
    assert [entity.text for entity in model.entities(["We saw Ste. Marie. We saw Ste. Marie."])[0]] == [
        "Ste. Marie"
    ] * 2


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_raw_sentences_know_their_line(ending, train, cli, tmp_path):
    train([(["Odo", "waved", "."], ["B-PER", "O", "O"])]).save(tmp_path / "model")
    (tmp_path / "new.txt").write_bytes("One.\nTwo of\nthem. Three.\n\nFive.".replace("\n", ending).encode())
    out = cli("label", tmp_path / "model", tmp_path / "new.txt", "--format", "raw", "--least-sure", 9).out
    lines = {row["text"][:3]: row["meta"]["line"] for row in map(json.loads, out.splitlines())}
    assert lines == {"One": 1, "Two": 2, "Thr": 3, "Fiv": 5}


def treebank(sentences, gap):
    for words in sentences:
        arcs = [(2, "nsubj", "N"), (0, "root", "V"), (2, "obj", "N"), (2, "punct", "P")]
        heads, relations, tags = zip(*arcs)
        yield {"text": gap.join(words), "tokens": words, "head": heads, "deprel": relations, "upos": tags}


def test_a_parser_finds_sentences_that_no_space_divides(train):
    sentences = [
        [who, does, what, "。"] for who in ("猫", "小狗") for does in ("看", "喜欢") for what in ("鱼", "月亮")
    ]
    parser = train(treebank(sentences * 3, ""), task="dependency")
    for gap in ("", " "):
        assert parser.parse([gap.join(map("".join, sentences[:3]))])[0].count("# text") == 3


@pytest.mark.parametrize("word", ["x" * 300, "7" * 300], ids=["letters", "digits"])
def test_a_parser_keeps_a_long_word_whole(word, train):
    parser = train(treebank([["Odo", "saw", "Mei", "."]] * 3, " "), task="dependency")
    assert f"\t{word}\t" in parser.parse([f"Odo saw {word} ."])[0]


def test_a_file_with_a_text_on_each_line_is_cut_at_every_one(train, cli, tmp_path):
    lines = ["My parcel has still not come, and I spoke about it with Ada", "Marsh is where I live"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    train([(["Ada", "sang"], ["B-PER", "O"])]).save(tmp_path / "model")
    for cut, wanted in ("auto", ["\n".join(lines)]), ("lines", lines):
        written = cli("label", tmp_path / "model", tmp_path / "a.txt", "--format", "raw", "--cut", cut).out
        assert [json.loads(line)["sentence"] for line in written.splitlines()] == wanted
