"""Labelling many sentences at once gives what labelling each by itself does."""

import json
import random
import subprocess
import sys
from itertools import groupby, pairwise

import numpy as np
import pytest
import torch

from structeg.io.formats.json_items import json_line
from structeg.io.sentences import Sentence, in_documents
from structeg.models import base
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from structeg.text import mentions, numbering, prose, tokens
from structeg.text.numbering import Encoded
from structeg.text.tags import IOB2, Tagging
from structeg.text.tokens import Cutting
from structeg.text.traits import traits_of

pytestmark = pytest.mark.quick
PIECES = [
    "Ada",
    "ada",
    "ADA",
    "Leeds",
    "Mr",
    "of",
    "Ave",
    ".",
    "?",
    "。",
    "字",
    ")",
    "“",
    "’s",
    *" " * 6,
    "\n",
    "\r\n",
    "\u200b",
]


def text_of(seed, length):
    return "".join(random.Random(seed).choices(PIECES, k=length))


@pytest.fixture(scope="module")
def model(train):
    sentences = DataReader().training(KINDS["tagger"], "sample:train").sentences
    documents = []
    for begin in range(0, len(sentences), 8):
        text, spans = "", []
        for sentence in sentences[begin : begin + 8]:
            starts = np.cumsum([len(text), *(len(word) + 1 for word in sentence.words)]).tolist()
            spans += [[starts[a], starts[b] - 1, kind] for a, b, kind in IOB2.spans(sentence.labels)]
            text += " ".join(sentence.words) + "\n"
        documents.append({"text": text, "label": spans})
    trained = train(documents)
    assert trained._model.resources.mentions
    trained.texts = [document["text"] for document in documents]
    return trained


def rounded(found):
    return [[(*entity[:4], round(entity.confidence, 9)) for entity in own] for own in found]


@pytest.mark.parametrize("threads", [1, 2])
def test_blocks_threads_and_a_full_memo_change_no_entity(model, threads, monkeypatch):
    texts = [*model.texts, "", " \n", *(text_of(seed, 60) for seed in range(10)), "".join(model.texts)]
    one_by_one = [model.entities([text], known=[None])[0] for text in texts]
    assert sum(map(len, one_by_one)) > 500
    for module, name in [(numbering, "MOST_REMEMBERED"), (tokens, "MOST_REMEMBERED"), (prose, "BLOCK")]:
        monkeypatch.setattr(module, name, 50)
    model._model.layout.cutting._runs.clear()
    monkeypatch.setattr("structeg.models.texts.BLOCK", 3000)
    monkeypatch.setattr(base, "_BATCH_EFFORT", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert rounded(model.entities(texts)) == rounded(one_by_one)
    sentences = [line.split() for text in model.texts for line in text.splitlines()]
    assert model.predict(sentences) == [model.predict([words])[0] for words in sentences]
    assert len(model._model.features._memo._numbering) < 200
    assert len(model._model.layout.cutting._runs) <= 50


@pytest.mark.parametrize("offsets", ["characters", "utf16_lf"])
def test_the_lines_of_raw_text_are_plain_json(model, offsets, cli, tmp_path):
    text = model.texts[0] + 'Ada "Lovelace"\tof 😀 Leeds\x7f\\ met\u2028Mei.\r\n' + model.texts[1]
    (tmp_path / "a.txt").write_bytes(text.encode())
    model.save(tmp_path / "model")
    lines = cli("label", tmp_path / "model", tmp_path / "a.txt", "--format", "raw", "--offsets", offsets).out
    records = list(map(json.loads, lines.split("\n")[:-1]))
    assert "".join(map(json_line, records)) == lines
    found = [(entity["text"], entity["type"], entity["confidence"]) for r in records for entity in r["entities"]]
    assert found == [(e.text, e.label, round(e.confidence, 6)) for e in model.entities([text])[0]]
    units = text if offsets == "characters" else text.replace("\r\n", "\n").replace("😀", "😀😀")
    assert all(units[e["start"] : e["end"]] == e["text"] for r in records for e in r["entities"] if e["text"].isascii())


@pytest.mark.parametrize(
    "cutting", [Cutting(), Cutting(plain_quotes=True, abbreviations=["Ave."], ends_at_lines=False, longest=7)]
)
@pytest.mark.parametrize("seed", range(10))
def test_a_text_is_cut_alike_however_it_arrives(cutting, seed, monkeypatch):
    def cut(blocks):
        found = []
        for block in prose.cut_prose(blocks, cutting, in_documents=True):
            words = [(word, type(word), start) for word, start in zip(block.listed(), block.starts + block.offset)]
            found += [(n in block.documents, words[a:b]) for n, (a, b) in enumerate(pairwise(block.firsts))]
        return found

    text = text_of(seed, 9000 if seed == 0 else 200)
    whole = cut([text])
    assert cut(text.splitlines(keepends=True)) == whole
    sentences = [Sentence([words], 0, len(words), opens_document=n == 0) for n, (_, words) in enumerate(whole)]
    assert [sentence.words.begin == 0 for sentence in in_documents(sentences)] == [opens for opens, _ in whole]


def spelled_out(sentences, own, word):
    """What the other sentences say of a word, by the definition."""
    cases, uses = set(), []
    for words in sentences[:own] + sentences[own + 1 :]:
        cases |= {"l"} if word.lower() in words else set()
        padded = ["", *words, ""]
        runs = (list(run) for is_run, run in groupby(range(len(padded)), lambda t: padded[t][:1].isupper()) if is_run)  # noqa: B023
        for run in () if "".join(words).isupper() else runs:
            for t in (t for t in run if padded[t].lower() == word.lower()):
                cases |= {"T" if padded[t].istitle() else "U"} if t > 1 else set()
                around = [padded[n] for n in (t - 1, t + 1, run[0] - 1, run[-1] + 1)]
                place = f"{min(t - run[0], 2)}{min(run[-1] - t, 2)}"
                uses.append((len(run), [*around, place, padded[run[0]], padded[run[-1]]]))
    return ["".join(sorted(cases)), *max(uses, key=lambda use: use[0], default=(0, [None] * 7))[1]]


@pytest.mark.parametrize("seed", range(20))
def test_mentions_follow_their_definition(seed):
    draw = random.Random(seed)
    vocabulary = ["Ada", "ada", "ADA", "Mei", "MEI", "of", "É", "é", "1", "McCoy"]
    documents = [[draw.choices(vocabulary, k=draw.randrange(7)) for _ in range(draw.randrange(6))] for _ in range(3)]
    sentences = [words for document in documents for words in document]
    words = Encoded.of(word for sentence in sentences for word in sentence)
    starts, firsts = (np.cumsum([0, *map(len, own)]) for own in (sentences, documents))
    found = mentions.mentions_in(mentions.Documents(words, traits_of(words), starts, firsts))
    strings = [*mentions.CODES, *words.strings]
    assert [[strings[n] for n in row] for row in found] == [
        spelled_out(document, n, word) if word[0].isupper() else [None] * 8
        for document in documents
        for n, sentence in enumerate(document)
        for word in sentence
    ]


@pytest.mark.parametrize("scheme", ["IOB1", "IOE1", "IOB2"])
@pytest.mark.parametrize("bioes", [False, True])
def test_tags_spans_and_dev_scores_by_arrays_are_those_by_strings(scheme, bioes, train):
    draw = random.Random(0)
    tagging = Tagging(scheme)
    tags = [tagging.convert(draw.choices(["O", "B-X", "I-X", "B-Y", "I-Y"], k=6)) for _ in range(30)]
    examples = [(draw.choices("abc", k=6), own) for own in tags]
    tagger = train(examples, scheme=scheme, bioes=bioes, max_epochs=2)._model
    inputs = [[words] for words, _ in examples] + [[[]]]
    ((paths, group),) = tagger.groups(inputs)
    states = [[tagger.states[k] for k in paths[a:b]] for a, b in pairwise(group.starts)]
    predicted = tagger.predict(inputs)
    assert predicted == list(map(tagging.convert, states))
    assert [[(e.start, e.end, e.label) for e in own] for own in tagger.entities(inputs)] == list(
        map(tagging.spans, predicted)
    )
    dev = DataReader().held_out(tagger, examples)
    assert 0 < tagger.judge(dev)() == tagger.score(dev, predicted[:-1])["f1"] < 1


def test_work_in_threads_may_ask_for_threads_again():
    program = """
import os, time, torch
from structeg.kernels.threads import in_order
torch.set_num_threads(os.cpu_count() + 1)
def inner(n):
    time.sleep(0.01)
    return sum(in_order(abs, range(n)))
print(sum(in_order(inner, range(40))))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert int(done.stdout) == sum(sum(range(n)) for n in range(40))
