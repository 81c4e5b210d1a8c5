"""The parsers on CRAFT's sentences of up to 40 words, and on UD Atis."""

import tempfile

import structeg
from scripts.benchmarks.common import data, evaluate, fit, say, timed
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
    """The dependency parser with and without a frozen bert-base-cased, trained on EWT's dev file."""
    for config in ("dependency", "dependency_encoder"):
        with tempfile.TemporaryDirectory() as folder:
            process, report = fit(folder, data("ud_en_ewt/dev.conllu"), "--config", config)
            scores = evaluate(folder, data("ud_en_ewt/test.conllu"))
            say(
                f"{config}: test UAS {100 * scores['uas']:.2f}, LAS {100 * scores['las']:.2f}; "
                f"gap {report['gap']:.2g} after {report['passes']} passes, {process.seconds:.0f} s in all"
            )


def log() -> None:
    """All three under the log objective, to a certified gap."""
    for config in ("parser", "wcfg", "dependency"):
        _run(config, "log")


BENCHMARKS = [spans, grammar, pcfg, dependency, encoder, log]
