"""The parsers on CRAFT's sentences of up to 40 words, and on UD Atis."""

import io
import logging
import re
import tempfile
from pathlib import Path

import structeg
from scripts.benchmarks.common import data, evaluate, fit, say, tagged, timed
from structeg.models.reading import DataReader


def _run(config: str, objective: str = "hinge") -> None:
    pattern, limit = ("ud_en_atis/{}.conllu", 500) if config == "dependency" else ("craft/{}.ptb", 40)
    train, dev, test = (data(pattern.format(split)) for split in ("train", "dev", "test"))
    with tempfile.TemporaryDirectory() as folder:
        process, report = fit(folder, train, "--config", config, "--model.objective", objective, "--model.tol", 1e-2)
        outcome = (
            f"{objective}: gap {report['gap']:.2g} after {report['passes']} passes, {report['seconds']:.0f} s"
            if report
            else "counts"
        )
        say(f"{outcome}; in all {process.seconds:.0f} s and {process.gigabytes:.2f} GB")
        if objective != "hinge":
            return
        for name, file in (("dev", dev), ("test", test)):
            scores = evaluate(folder, file, "--max_length", limit)
            say(
                f"  {name}: "
                + ", ".join(f"{key} {100 * scores[key]:.2f}" for key in ("uas", "las", "f1") if key in scores)
            )
        model = structeg.load(f"{folder}/model")
        words = [sentence.inputs[0] for sentence in DataReader().held_out(model._model, dev, limit)][:1000]
        say(f"  {len(words) / timed(lambda: model.predict(words)):,.0f} sentences a second, tagging included")


def spans() -> None:
    """The span parser."""
    _run("parser")


def grammar() -> None:
    """The trained grammar."""
    _run("wcfg")


def pcfg() -> None:
    """The PCFG from counts."""
    _run("pcfg")


def dependency() -> None:
    """The dependency parser."""
    _run("dependency")


def encoder() -> None:
    """The dependency parser on all of EWT, with a table of pieces and with a frozen bert-base-cased."""
    table = "dependency", "--model.word_vectors", "FacebookAI/roberta-base"
    for options in (table, ("dependency_encoder", "--trainer.precision", "bf16-mixed")):
        with tempfile.TemporaryDirectory() as folder:
            process, report = fit(folder, data("ud_en_ewt/train.conllu"), "--config", *options)
            scores = evaluate(folder, data("ud_en_ewt/test.conllu"))
            say(
                f"{options[-1]}: test UAS {100 * scores['uas']:.2f}, LAS {100 * scores['las']:.2f}; "
                f"{report['passes']} passes, {process.seconds:.0f} s and {process.gigabytes:.1f} GB in all"
            )


def log() -> None:
    """All three under the log objective, to a certified gap."""
    for config in ("parser", "wcfg", "dependency"):
        _run(config, "log")


def raw() -> None:
    """Trained on all of EWT, and scored on its test text by udtools."""
    _from_raw_text("ud_en_ewt", "train")


def hebrew() -> None:
    """The same for the Hebrew treebank, trained on its dev file."""
    _from_raw_text("ud_he_htb", "dev")


def _from_raw_text(treebank: str, split: str) -> None:
    from udtools import udeval

    logging.disable(logging.WARNING)
    parser = structeg.fit(data(f"{treebank}/{split}.conllu"), config="dependency", enable_progress_bar=False)
    test = data(f"{treebank}/test.conllu")
    gold = Path(test).read_text()
    texts = re.findall(r"^# (?:(newpar|newdoc)|text = (.*))", gold, re.MULTILINE)
    running = "".join("\n\n" if mark else text + " " for mark, text in texts)
    say(f"on gold tokens: LAS {100 * parser.evaluate(test)['las']:.1f}")
    for name, text in (("a sentence a paragraph", "\n\n".join(text for _, text in texts)), ("paragraphs", running)):
        files = [udeval.load_conllu(io.StringIO(own), name, {}) for own in (gold, parser.parse([text])[0])]
        scores = udeval.evaluate(*files)
        say(
            name
            + ": "
            + ", ".join(f"{key} {100 * scores[key].f1:.1f}" for key in ("Sentences", "Words", "UPOS", "LAS"))
        )
    words = [sentence.inputs[0] for sentence in tagged(test)]
    given, whole = timed(lambda: parser.predict(words), 3), timed(lambda: parser.parse([running]), 3)
    say(f"given tokens {given:.2f} s, raw text {whole:.2f} s: {whole / given:.2f} x")


BENCHMARKS = [raw, hebrew, spans, grammar, pcfg, dependency, encoder, log]
