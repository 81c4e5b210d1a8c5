"""A model of CoNLL-2003's tokens, on the same text as it would be written."""

import re
from collections.abc import Callable, Sequence

import structeg
from scripts.benchmarks.common import conll, data, say
from structeg.io.sentences import Sentence
from structeg.text.tags import Tagging

_CLOSES = re.compile(r"[.,;:!?%)\]]|\.\.\.|n't|'(s|re|ve|ll|d|m)?", re.IGNORECASE)
_OPENS = ("(", "[", "$")
Gold = set[tuple[int, int, str]]


def spaced(words: Sequence[str]) -> tuple[str, list[int]]:
    """A sentence without the spaces that tokenising added, and where each word begins."""
    text = ""
    starts = []
    joined = True
    quoting = False
    for word in words:
        quoting ^= word == '"'
        text += "" if joined or _CLOSES.fullmatch(word) or (word == '"' and not quoting) else " "
        starts.append(len(text))
        text += word
        joined = word in _OPENS or (word == '"' and quoting)
    return text, starts


def written(sentences: Sequence[Sentence], between: Callable[[str], str]) -> tuple[str, Gold]:
    """The sentences as one text, and its entities by character."""
    text = ""
    gold: Gold = set()
    for sentence in sentences:
        text += between(text) if text else ""
        own, starts = spaced(words := sentence.words)
        for begin, end, kind in Tagging("IOB2").spans(sentence.labels):
            gold.add((len(text) + starts[begin], len(text) + starts[end - 1] + len(words[end - 1]), kind))
        text += own
    return text, gold


def _f1(model: object, texts: Sequence[tuple[str, Gold]]) -> str:
    found = [{(e.start, e.end, e.label) for e in own} for own in model.entities([text for text, _ in texts])]
    correct = sum(len(own & gold) for own, (_, gold) in zip(found, texts))
    return f"{200 * correct / sum(len(own) + len(gold) for own, (_, gold) in zip(found, texts)):.2f}"


def raw() -> None:
    """F1 by character offsets, beside that on the corpus's own tokens."""
    model = structeg.fit(data("conll2003/train.txt"), data("conll2003/dev.txt"), enable_progress_bar=False)
    for split in ("dev", "test"):
        documents: list[list[Sentence]] = []
        for sentence in conll(split):
            documents += [[]] * (sentence.opens_document or not documents)
            documents[-1].append(sentence)
        alone = model.evaluate([(sentence.inputs[0], sentence.labels) for sentence in conll(split)])["f1"]
        texts = [written([sentence], str) for sentence in conll(split)]
        say(f"{split}, each sentence alone: tokens {100 * alone:.2f}, prose {_f1(model, texts)}")
        whole = model.evaluate(data(f"conll2003/{split}.txt"))["f1"]
        texts = [written(own, lambda text: " " if text.rstrip('"')[-1:] in ".?!" else "\n") for own in documents]
        run_on = [written(own, lambda text: " ") for own in documents]
        say(
            f"{split}, documents: tokens {100 * whole:.2f}, prose {_f1(model, texts)}; "
            f"{_f1(model, run_on)} where titles and tables lose their line breaks"
        )


BENCHMARKS = [raw]
