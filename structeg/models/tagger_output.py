"""A tagger's output with confidences, entities and runners-up."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from structeg.data.formats.base import Format, Sentence
from structeg.data.formats.columns import ColumnFormat
from structeg.data.formats.records import JsonFormat, json_line
from structeg.errors import InputError
from structeg.models.base import Output
from structeg.models.posterior import Posterior
from structeg.tags import Span

if TYPE_CHECKING:
    from structeg.models.tagger import Tagger


def render(tagger: "Tagger", reader: Format, sentences: Sequence[Sentence], output: Output) -> str:
    as_json = output.json or isinstance(reader, JsonFormat)
    if not as_json and (not reader.takes_notes or (output.nbest and not isinstance(reader, ColumnFormat))):
        raise InputError(f"the format {reader.layout.format} has no place for that; add --json")
    design = tagger.prepare([sentence.inputs for sentence in sentences])
    chains, pieces = tagger.paths(design), []
    for i, sentence in enumerate(sentences):
        if not sentence.length:
            if not as_json:
                pieces.append(reader.write(sentence, [], []))
            elif reader.layout.format in ("text", "jsonl"):  # There, each line has an answer.
                pieces.append(json_line((sentence.source or {}) | {"tokens": [], "tags": [], "entities": []}))
            continue
        posterior = Posterior(design, chains, i, tagger.weights, tagger.form.sharpness)
        path = chains.labels[chains.starts[i] : chains.starts[i + 1]].tolist()
        if as_json:
            pieces.append(json_line(_record(tagger, reader, sentence, posterior, path, output)))
        else:
            pieces.append(_in_place(tagger, reader, sentence, posterior, path, output))
    return "".join(pieces)


def _tags(tagger: "Tagger", path: list[int]) -> list[str]:
    return tagger.in_scheme([tagger.labels[label] for label in path])


def _in_place(
    tagger: "Tagger", reader: Format, sentence: Sentence, posterior: Posterior, path: list[int], output: Output
) -> str:
    def one(labels: list[int]) -> str:
        notes = [f"{posterior.marginals[t, label]:.4f}" for t, label in enumerate(labels)]
        return reader.write(sentence, _tags(tagger, labels), notes if output.confidence else None)

    if output.nbest is None:
        return one(path)
    return "".join(
        f"# rank = {rank}\n# probability = {probability:.6g}\n{one(labels).rstrip(chr(10))}\n\n"
        for rank, (probability, labels) in enumerate(posterior.best(output.nbest), 1)
    )


def _record(
    tagger: "Tagger", reader: Format, sentence: Sentence, posterior: Posterior, path: list[int], output: Output
) -> dict[str, Any]:
    tags, words = _tags(tagger, path), None if reader.has_attributes else sentence.inputs[0]
    if isinstance(reader, JsonFormat):
        record = reader.with_tags(sentence.source, tags)
    else:
        record = {"tags": tags} if words is None else {"tokens": words, "tags": tags}
    record["entities"] = [
        {"start": begin, "end": end, "type": kind}
        | ({} if words is None else {"text": " ".join(words[begin:end])})
        | {"confidence": round(_span_probability(tagger, posterior, path, (begin, end, kind)), 6)}
        for begin, end, kind in tagger.tagging.spans(tags)
    ]
    if output.confidence:
        record["confidences"] = posterior.marginals[np.arange(len(path)), path].round(6).tolist()
    if output.nbest is not None:
        best = posterior.best(output.nbest)
        record["nbest"] = [{"tags": _tags(tagger, labels), "probability": probability} for probability, labels in best]
    return record


def _span_probability(tagger: "Tagger", posterior: Posterior, path: list[int], span: Span) -> float:
    """That exactly this span is an entity: its tags are these, and neither neighbour carries it on."""
    (begin, end, _), labels, spans = span, tagger.labels, tagger.tagging.spans
    if tagger.tagging.scheme is None:
        return float(posterior.marginals[begin, path[begin]])
    allowed = np.ones(posterior.marginals.shape, np.bool_)
    allowed[begin:end] = np.arange(len(labels)) == np.array(path[begin:end])[:, None]
    if begin:
        allowed[begin - 1] = [spans([label, labels[path[begin]]])[-1][0] == 1 for label in labels]
    if end < len(path):
        allowed[end] = [spans([labels[path[end - 1]], label])[0][1] == 1 for label in labels]
    return posterior.probability(allowed)
