"""How near the default models' confidences are to their accuracy, with no dev data."""

import time
from unittest.mock import patch

import numpy as np

import structeg
from scripts.benchmarks.common import data, say
from structeg.models.base import Extras
from structeg.models.reading import DataReader
from structeg.training import checkpointer


def _fit(train: str, **options: object) -> tuple[object, float]:
    """The model, and the time that calibration has added, as a share."""
    spent = []

    def calibrate(run, calibrate=checkpointer.calibrate):
        began = time.perf_counter()
        calibrated = calibrate(run)
        spent.append(time.perf_counter() - began)
        return calibrated

    began = time.perf_counter()
    with patch.object(checkpointer, "calibrate", calibrate):
        model = structeg.fit(train, enable_progress_bar=False, **options)
    return model._model, spent[0] / (time.perf_counter() - began - spent[0])


def taggers() -> None:
    """Mean confidence and accuracy on test data, for tokens and for the predicted entities."""
    _fit("sample:train")
    corpora = {"CoNLL-2003": (data("conll2003/train.txt"), data("conll2003/test.txt"))}
    corpora |= {name: (f"{name}:train", f"{name}:test") for name in ("wnut17", "uner_da_ddt")}
    for name, (train, test) in corpora.items():
        model, added = _fit(train)
        sentences = DataReader().held_out(model, test)
        tokens, entities = [], []
        predictions = model.annotate([s.inputs for s in sentences], None, Extras(entities=True, confidences=True))
        for sentence, prediction in zip(sentences, predictions):
            explicit = model.tagging.explicit().convert
            tokens += zip(prediction.confidences, np.array(explicit(prediction.tags)) == explicit(sentence.labels))
            spans = model.tagging.spans(sentence.labels)
            entities += [(e.confidence, (e.start, e.end, e.label) in spans) for e in prediction.entities]
        means = "tokens {:.3f} and {:.3f}; entities {:.3f} and {:.3f}".format(
            *np.mean(tokens, 0), *np.mean(entities, 0)
        )
        say(f"{name}: {means}; {added:.0%} more time")


def parsers() -> None:
    """The same for the heads of EWT and the constituents of CRAFT, each trained on its dev file."""
    model, added = _fit(data("ud_en_ewt/dev.conllu"), task="dependency")
    sentences = DataReader().held_out(model, data("ud_en_ewt/test.conllu"))[::4]
    rows = [pair for s in sentences for pair in zip(model.marginals([s.inputs])[0], s.arcs)]
    means = np.mean([(max(row.values()), max(row, key=row.get) == arc[0]) for row, arc in rows], 0)
    say("heads: {:.3f} and {:.3f}; {:.0%} more time".format(*means, added))
    for task in ("parser", "wcfg"):
        model, added = _fit(data("craft/dev.ptb"), task=task)
        rows = []
        for sentence in DataReader().held_out(model, data("craft/test.ptb"), 40)[::40]:
            (marginals,), (tree,) = model.marginals([sentence.inputs]), model.predict([sentence.inputs])
            for first, last, label in set(tree.brackets[1:]):
                rows.append(
                    (marginals.get((first, last + 1, label), 0), (first, last, label) in sentence.tree.brackets)
                )
        say("{}: {:.3f} and {:.3f}; {:.0%} more time".format(task, *np.mean(rows, 0), added))


BENCHMARKS = [taggers, parsers]
