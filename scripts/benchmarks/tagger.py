"""Training the sparse tagger, beside CRFsuite."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import torch

from scripts.benchmarks.attributes import attribute_lists
from scripts.benchmarks.common import (
    ALL_CORES,
    ONE_CORE,
    RESULTS,
    conll,
    conll_set,
    data,
    dicts,
    dual_run,
    eg,
    evaluate,
    first,
    fit,
    passes,
    python,
    say,
    timed,
)
from scripts.benchmarks.crfsuite import ALL_PAIRS, Reached, Trainer
from structeg.estimators import ChainTagger
from structeg.io import storage
from structeg.models.training_set import MatrixSet
from structeg.report import Report


def _race(C: float, c1: float) -> None:
    train = conll("train")
    training_set = conll_set(train)
    optimum = eg(training_set, C, "log", 1e-6, l1=c1 * C)[-1].primal
    near, certified = _middle_run(training_set, C, c1, optimum)
    say(
        f"EG: optimum {optimum:.3f}; within 1e-4 after {near.passes} passes, {near.seconds:.2f} s; "
        f"certified after {certified.passes}, {certified.seconds:.2f} s"
    )
    others = {} if c1 or C != 1 else {"on all cores": _on_all_cores(training_set, optimum), "from dicts": _from_dicts()}
    settings = ALL_PAIRS | {"c1": c1, "c2": 1 / (2 * C), "max_iterations": 1000, "epsilon": 1e-12, "delta": 1e-12}
    X = dicts("train")
    began = time.perf_counter()
    trainer = Trainer(X, (s.labels for s in train), settings)
    trainer.goal = 0.0 if c1 else optimum * (1 + 1e-4) / C  # With an L1 term it runs on, to write its model.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Reached):
        trainer.train(f"{folder}/crfsuite")
        eg(training_set, C, "log", 1e-4, l1=c1 * C)
        training_set.update_model()
        storage.write(f"{folder}/ours", training_set.model.state())
        ours = sum(file.stat().st_size for file in Path(folder, "ours").iterdir())
        say(f"model files: ours {ours / 1e6:.2f} MB, CRFsuite's {os.path.getsize(f'{folder}/crfsuite') / 1e6:.2f} MB")
    close = [n for n, (_, loss) in enumerate(trainer.trace) if loss * C <= optimum * (1 + 1e-4)]
    last = close[0] if close else len(trainer.trace) - 1
    seconds, loss = trainer.trace[last]
    RESULTS[f"optimum at C = {C:g}"] = near.seconds, seconds
    say(f"CRFsuite: {loss * C / optimum - 1:.2g} from the optimum after {last + 1} iterations, {seconds:.1f} s")
    say(
        f"ratio {'' if close else 'over '}{seconds / near.seconds:.0f} to come as close, "
        f"{seconds / certified.seconds:.0f} to certify it"
    )
    for name, our_time in others.items():
        theirs = seconds + (trainer.began - began) * (name == "from dicts")
        say(f"{name}: {our_time:.2f} s against {theirs:.1f}; ratio {theirs / our_time:.0f}")


def _middle_run(training_set: MatrixSet, C: float, c1: float, optimum: float) -> tuple[Report, Report]:
    """Of five, since a run is short. Its reports on coming within 1e-4 of the optimum, and on proving that."""
    runs = [eg(training_set, C, "log", 1e-4, l1=c1 * C) for _ in range(5)]
    reports = sorted(runs, key=lambda reports: reports[-1].seconds)[2]
    return first(reports, lambda report: report.primal <= optimum * (1 + 1e-4)), reports[-1]


def _on_all_cores(training_set: MatrixSet, optimum: float) -> float:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    near, _ = _middle_run(training_set, 1.0, 0.0, optimum)
    torch.set_num_threads(1)
    return near.seconds


def _from_dicts() -> float:
    """`ChainTagger.fit` to a certified 1e-4, from call to return."""
    X, y = dicts("train"), [sentence.labels for sentence in conll("train")]
    return timed(lambda: ChainTagger(tol=1e-4).fit(X, y), 0)


def log() -> None:
    """CoNLL-2003, log, C = 1: the time to come within 1e-4 of the optimum."""
    _race(1.0, 0.0)


def large_c() -> None:
    """The same at C = 10."""
    _race(10.0, 0.0)


def l1() -> None:
    """The same at c1 = c2 = 0.1."""
    _race(5.0, 0.1)


def hinge() -> None:
    """CoNLL-2003, hinge, C = 0.1: passes to a certified gap."""
    reports = eg(conll_set(conll("train")), 0.1, "hinge", 1e-3)
    for gap in (1e-2, 1e-3):
        report = first(reports, lambda report, gap=gap: report.gap <= gap)
        say(f"{gap:g}: {report.passes} passes, {report.seconds:.1f} s")


def default() -> None:
    """The whole default fit on all cores, and labelling, beside python-crfsuite's defaults on the same features."""
    import pycrfsuite

    import structeg

    train, dev, test = (data(f"conll2003/{split}.txt") for split in ("train", "dev", "test"))
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, "sample:train", "--data.val", "sample:dev")  # This compiles.
        ours, report = fit(folder, train, "--data.val", dev, environment=ALL_CORES)
        theirs = python("-m", "scripts.benchmarks.crfsuite", train, f"{folder}/crfsuite")
        say(
            f"fit: {ours.seconds:.1f} s ({report['passes']} passes, {report['seconds']:.1f} s), {ours.gigabytes:.2f} GB"
        )
        say(f"CRFsuite: {theirs.seconds:.1f} s, {theirs.gigabytes:.2f} GB; ratio {theirs.seconds / ours.seconds:.1f}")
        model, peer, extract = structeg.load(f"{folder}/model"), pycrfsuite.Tagger(), attribute_lists("default")
        peer.open(f"{folder}/crfsuite")
        words = [sentence.inputs[0] for sentence in conll("test")]
        peers = model._model.score(conll("test"), [peer.tag(extract(sentence)) for sentence in words])["f1"]
        dev_f1, test_f1 = (100 * evaluate(folder, file)["f1"] for file in (dev, test))
        say(f"F1: dev {dev_f1:.2f}, test {test_f1:.2f}; CRFsuite's test {100 * peers:.2f}")
        a, b = timed(lambda: model.predict(words)), timed(lambda: [peer.tag(extract(sentence)) for sentence in words])
        tokens = sum(map(len, words))
        say(f"labelling: {tokens / a:,.0f} tokens/s against {tokens / b:,.0f}; ratio {b / a:.1f}")
    RESULTS.update({"whole fit": (ours.seconds, theirs.seconds), "F1": (test_f1, 100 * peers), "tagging": (a, b)})


def corpora() -> None:
    """The defaults on other corpora, and an HMM from counts."""
    runs = [
        ("wnut17:train", "wnut17:test", []),
        ("uner_da_ddt:train", "uner_da_ddt:test", []),
        (data("conll2000/train.txt"), data("conll2000/test.txt"), ["--data.feature_columns", "[2]"]),
        (data("conll2003/train.txt"), data("conll2003/test.txt"), ["--config", "hmm"]),
    ]
    for train, test, options in runs:
        with tempfile.TemporaryDirectory() as folder:
            process, report = fit(folder, train, *options)
            outcome = f"gap {report['gap']:.2g} after {report['passes']} passes" if report else "HMM"
            say(
                f"{Path(train).parent.name or train}: {outcome}, {process.seconds:.0f} s, "
                f"test F1 {100 * evaluate(folder, test)['f1']:.2f}"
            )


def scaling() -> None:
    """Ten copies of CoNLL-2003 beside one: seconds for a pass, and memory."""
    with tempfile.TemporaryDirectory() as folder:
        text, found = Path(data("conll2003/train.txt")).read_text(), []
        for copies in (1, 10):
            Path(folder, "train.txt").write_text((text + "\n") * copies)
            process, report = fit(folder, f"{folder}/train.txt", "--trainer.max_epochs", 6, "--model.C", 0.1 / copies)
            found.append((report["seconds"] / report["passes"], process.gigabytes))
            say(f"{copies} copies: {found[-1][0]:.2f} s a pass, {found[-1][1]:.2f} GB")
        say(f"ratios {found[1][0] / found[0][0]:.1f} and {found[1][1] / found[0][1]:.1f}")


def compiling() -> None:
    """The first fit on a machine, beside the second."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "structeg", "fit", "--data.train", "sample:train", "--data.val", "sample:dev"]
        command += ["--trainer.default_root_dir", folder]
        cold, warm = (python(*command, environment=ONE_CORE | {"NUMBA_CACHE_DIR": folder}).seconds for _ in range(2))
        say(f"first {cold:.1f} s, second {warm:.1f} s")


def path() -> None:
    """Five values of C with warm starts, beside five cold runs."""
    training_set = conll_set(conll("train"))
    for objective, tol, values in [("hinge", 1e-2, [0.01, 0.02, 0.05, 0.1, 0.2]), ("log", 1e-3, [0.5, 1, 2, 5, 10])]:
        cold = [eg(training_set, C, objective, tol)[-1] for C in values]
        run = dual_run(training_set, C=values[0], objective=objective, tol=tol)
        for C in values:
            if values[0] != C:
                run.solver.warm_start(C)
            *_, warm = passes(run)
        total = sum(report.seconds for report in cold)
        say(
            f"{objective}: {warm.passes} passes, {warm.seconds:.1f} s against {sum(r.passes for r in cold)}, "
            f"{total:.1f} s; share {warm.seconds / total:.2f}"
        )


def retraining() -> None:
    """After 5% more sentences: passes from the earlier run, beside a cold run's."""
    blocks = Path(data("conll2003/train.txt")).read_text().split("\n\n")
    for config in ("tagger", "crf"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "less.txt").write_text("\n\n".join(blocks[: round(len(blocks) / 1.05)]))
            fit(f"{folder}/less", f"{folder}/less.txt", "--config", config)
            cold, warm = (
                fit(f"{folder}/all", data("conll2003/train.txt"), "--config", config, *more)[1]
                for more in ([], ["--model.init_from", f"{folder}/less"])
            )
            say(
                f"{config}: {warm['passes']} passes, {warm['seconds']:.1f} s against {cold['passes']}, "
                f"{cold['seconds']:.1f} s"
            )


BENCHMARKS = [log, large_c, l1, hinge, default, corpora, scaling, compiling, path, retraining]
