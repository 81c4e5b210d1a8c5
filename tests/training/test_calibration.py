"""Every model's confidences come from labels that its weights have not seen."""

import random

import numpy as np
import pytest

from structeg.lightning import EGModule, TaggingDataModule
from structeg.models.training_set import MatrixSet
from tests import toys
from tests.lightning.test_hybrid import Sparse

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|exists and is not)")


def signal(seed, sequences=1):
    """A thousand steps are few for so many features, so the model fits its own steps far better than new ones."""
    means = np.random.default_rng(0).normal(0, 0.1, (3, 128))
    generator = np.random.default_rng(seed)
    states = generator.integers(3, size=(sequences, 100)).repeat(10, 1)
    return [(means[own] + generator.normal(size=(1000, 128)), own) for own in states]


def sure_and_right(model, examples):
    """Each predicted label's confidence, and whether it is right."""
    inputs, gold = zip(*examples)
    rows = zip(model.marginals(inputs), model.predict(inputs), gold)
    return np.array([(chances[label], label == truth) for row in rows for chances, label, truth in zip(*row)]).T


@pytest.mark.parametrize("objective", ["hinge", "log"])
def test_a_signal_without_dev_data(objective, train):
    confidences, right = sure_and_right(train(signal(1), objective=objective), signal(2, 6))
    assert right[abs(confidences - 0.9) < 0.05].mean() == pytest.approx(0.9, abs=0.07)
    assert right[confidences > 0.9].mean() > 0.87


def noisy(count, seed, noise):
    """Sentences whose every word has a usual tag, and with the chance `noise` any tag."""
    generator = random.Random(seed)
    for _ in range(count):
        words = generator.choices("abcdef", k=8)
        yield words, [generator.choice("XYZ") if generator.random() < noise else "XYZ"[ord(w) % 3] for w in words]


def test_dev_data_counts_as_far_as_it_is_known(train):
    dev = [(words, [None, *tags[1:]]) for words, tags in noisy(200, 1, 0.6)]
    confidences, right = sure_and_right(train(noisy(100, 0, 0), dev), noisy(300, 2, 0.6))
    assert right.mean() < 0.65
    assert confidences.mean() == pytest.approx(right.mean(), abs=0.04)


def banks(count, seed, share):
    """Only so many of them are marked."""
    generator = random.Random(seed)
    for _ in range(count):
        place = generator.choice(["Korm", "Peru", "Oslo"])
        spans = [[12, 24, "ORG"], [20, 24, "LOC"]] if generator.random() < share else []
        yield {"text": f"We left the Bank of {place} today", "label": spans}


def test_the_nested_model_on_dev_data_of_another_kind(train):
    model = train(banks(40, 0, 1), banks(200, 1, 0.3), task="nested", C=1.0)
    new = list(banks(300, 2, 0.3))
    found = model.entities([row["text"] for row in new])
    precision = model.evaluate(new)["precision"]
    assert precision < 0.4
    assert np.mean([entity.confidence for own in found for entity in own]) == pytest.approx(precision, abs=0.07)
    for ranked in model.nbest([row["text"].split() for row in new[:5]], 30):
        probabilities = [probability for _, probability in ranked]
        assert probabilities == sorted(probabilities, reverse=True)


def disagreeing(kind, text):
    """The same sentences, of which half have other labels."""
    if kind == "classifier":
        return "".join(f"{(int(row[0]) + n % 2) % 3}{row[1:]}\n" for n, row in enumerate(text.splitlines()))
    if kind != "dependency":
        return "".join((row.replace("NP", "VP") if n % 2 else row) + "\n" for n, row in enumerate(text.splitlines()))
    blocks = [[row.split("\t") for row in block.splitlines()] for block in text.strip().split("\n\n")]
    for block in blocks[::2]:
        for number, row in enumerate(block):
            row[6] = str(number)
    return "".join("".join("\t".join(row) + "\n" for row in block) + "\n" for block in blocks)


@pytest.mark.parametrize("kind", ["classifier", "parser", "dependency"])
def test_every_other_kind_is_less_sure_after_dev_data_that_disagrees(kind, train, tmp_path):
    data, dev = toys.write(kind, tmp_path), tmp_path / f"dev.{toys.CORPORA[kind][0]}"
    example = {"1": 1.5} if kind == "classifier" else ["Ada", "saw", "the", "dog", "."]
    chances = []
    for text in (toys.CORPORA[kind][1](40, 1), disagreeing(kind, toys.CORPORA[kind][1](40, 1))):
        dev.write_text(text)
        ((_, probability),) = train(data, dev, task=kind, C=1.0).nbest([example], 1)[0]
        chances.append(probability)
    assert chances[0] > 0.9
    assert chances[1] < 0.7


def test_a_grammar_is_as_sure_as_its_dev_data_agrees(train, tmp_path):
    left, right = "(S (X (A a) (B b)) (C c))\n", "(S (A a) (Y (B b) (C c)))\n"
    data, dev = tmp_path / "train.mrg", tmp_path / "dev.mrg"
    data.write_text(left * 39 + right)
    dev.write_text(left * 70 + right * 30)
    ((_, probability),) = train(data, dev, task="wcfg", C=1.0).nbest([["a", "b", "c"]], 1)[0]
    assert probability == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("has_dev", [False, True])
@pytest.mark.parametrize("route", ["auto", pytest.param("general", marks=pytest.mark.slow)])
def test_a_modules_tagger_and_its_checkpoint(route, has_dev, tmp_path, caplog):
    noise = 0.6 if has_dev else 0.3
    dev = list(noisy(200, 1, noise)) if has_dev else None
    data = TaggingDataModule(list(noisy(600, 0, 0.3)), dev, features="basic", batch_size=100)
    module = EGModule(Sparse(data), C=0.1, tol=0.1, route=route)
    fitting = toys.trainer(enable_checkpointing=True, default_root_dir=tmp_path)
    fitting.fit(module, data)
    saved = EGModule.load_from_checkpoint(fitting.checkpoint_callback.best_model_path, scorer=Sparse(data))
    for tagger in (module.tagger, saved.tagger):
        confidences, right = sure_and_right(tagger, noisy(300, 2, noise))
        assert confidences.mean() == pytest.approx(right.mean(), abs=0.05)
    assert "calibrat" not in caplog.text


@pytest.mark.parametrize("has_dev", [False, True])
def test_a_tuned_encoder_never_sees_the_examples_that_calibrate(has_dev, encoder, train, monkeypatch):
    from structeg.models.tagger.model import Tagger

    examples = [([*words, f"w{n}"], [*tags, "O"]) for n, (words, tags) in enumerate(toys.pairs(30))]
    tuned, calibrating = set(), set()

    def losses(training_set, ids, objective, through_encoder, losses=MatrixSet.losses):
        tuned.update(f"w{i}" for i in ids)
        return losses(training_set, ids, objective, through_encoder)

    def log_loss(tagger, sentences, log_loss=Tagger.log_loss):
        calibrating.update(sentence.inputs[0][-1] for sentence in sentences)
        return log_loss(tagger, sentences)

    monkeypatch.setattr(MatrixSet, "losses", losses)
    monkeypatch.setattr(Tagger, "log_loss", log_loss)
    train(examples, toys.pairs(3) if has_dev else None, encoder=encoder, finetune_epochs=1, tol=0.2)
    assert (len(tuned), len(calibrating)) == ((30, 1) if has_dev else (27, 3))
    assert not tuned & calibrating
