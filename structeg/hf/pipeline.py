"""What `pipeline("token-classification")` does for a CRF. Other models get transformers' own class, untouched.

That class works on a CRF's logits too. But it drops what is past the encoder's window, never tells the model where
the given words begin, and groups entities by B and I alone.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from transformers import TokenClassificationPipeline
from transformers.pipelines import SUPPORTED_TASKS, AggregationStrategy

from structeg.arrays import starts_of
from structeg.hf.model import CRFForTokenClassification
from structeg.io.state import Json
from structeg.models.encoder.network import Piece, Subwords
from structeg.text.sentences import passages
from structeg.text.tags import OUTSIDE
from structeg.text.tokens import Cutting, Token


class _Word(NamedTuple):
    place: int  # of its first subword among the input's ids
    pieces: list[Piece]  # with places in the whole text


@dataclass
class _Text:
    """This holds a text for later steps. It is no tuple, which the pipeline would take apart in search of tensors."""

    text: str
    words: list[_Word]


class CRFPipeline(TokenClassificationPipeline):
    """A score is a word's marginal probability, or their mean over an entity."""

    def __new__(cls, *arguments: object, **options: Any) -> Any:
        model = options.get("model")
        if model is None or any(isinstance(part, CRFForTokenClassification) for part in model.modules()):
            return super().__new__(cls)
        return TokenClassificationPipeline(*arguments, **options)

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        if self.model.tokenizer is None:
            self.model.set_tokenizer(self.tokenizer)
        self._subwords = Subwords(copy.deepcopy(self.tokenizer.backend_tokenizer), self.tokenizer.unk_token_id or 0)
        self._spaced = copy.deepcopy(self._subwords)  # for words that come one by one
        self._spaced.restore_spaces()
        cutting = self.model.config.cutting
        self._cutting = None if cutting is None else Cutting(**cutting)

    def preprocess(self, sentence: str | list[str], offset_mapping: object = None, **options: Any) -> Iterator[Json]:
        """Yield the model's inputs for a text. An exported run reads it sentence by sentence, as trained."""
        if options["is_split_into_words"]:
            if not isinstance(sentence, list):
                raise ValueError("with is_split_into_words, each input must be a list of words")
            text = options["delimiter"].join(sentence)
            begins = starts_of([len(word + options["delimiter"]) for word in sentence]).tolist()
            chains = [self._from_words([Token(word, at, at + len(word)) for word, at in zip(sentence, begins)])]
        elif not isinstance(text := sentence, str):
            raise ValueError("each input must be a string, unless is_split_into_words is given")
        elif self._cutting is None:
            chains = [self._from_text(text)]
        else:
            chains = [self._from_words(passage.tokens) for passage in passages([text], self._cutting)] or [[]]
        earlier = 0
        for words in chains:
            yield self._inputs(text, words, earlier) | {"is_last": words is chains[-1]}
            earlier += sum(map(len, words))

    def _inputs(self, text: str, words: list[list[Piece]], earlier: int) -> Json:
        """Make the inputs for one sentence's words. `earlier` counts the subwords of the sentences before it."""
        subwords = self._subwords
        ids = subwords.before + [piece.id for word in words for piece in word] + subwords.after
        indices = starts_of([len(word) for word in words])[:-1] + len(subwords.before)
        input_ids = torch.tensor([ids or [subwords.unknown]])
        word_mask = torch.zeros_like(input_ids).index_fill(1, torch.from_numpy(indices).long(), 1)
        tensors = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "word_mask": word_mask}
        return tensors | {"found": _Text(text, list(map(_Word, (indices + earlier).tolist(), words)))}

    def _forward(self, inputs: Json) -> Json:
        chain = self.model.chain(inputs["input_ids"], inputs["attention_mask"], word_mask=inputs["word_mask"])
        best = chain.argmax()
        scores = chain.marginals().emissions.gather(2, best.clamp(min=0)[..., None])[..., 0]
        return {"best": best, "scores": scores, "found": inputs["found"], "is_last": inputs["is_last"]}

    def postprocess(
        self,
        all_outputs: Sequence[Json],
        aggregation_strategy: AggregationStrategy = AggregationStrategy.NONE,
        ignore_labels: Sequence[str] | None = None,
    ) -> list[Json]:
        ignored = [OUTSIDE] if ignore_labels is None else ignore_labels
        group = self._by_subword if aggregation_strategy == AggregationStrategy.NONE else self._by_entity
        rows: list[Json] = []
        for outputs in all_outputs:
            on_words = outputs["best"][0] >= 0
            rows += group(
                outputs["found"], outputs["best"][0, on_words].tolist(), outputs["scores"][0, on_words].tolist()
            )
        return [row for row in rows if row.get("entity", row.get("entity_group")) not in ignored]

    def _from_words(self, tokens: Sequence[Token]) -> list[list[Piece]]:
        (words,) = self._spaced.pieces([[token.text for token in tokens]])
        return [
            [Piece(piece.id, token.start + piece.start, token.start + piece.end) for piece in word]
            for token, word in zip(tokens, words)
        ]

    def _from_text(self, text: str) -> list[list[Piece]]:
        self._subwords.tokenizer.encode_special_tokens = True  # "[SEP]" in a text is text.
        encoding = self._subwords.tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
        ids = torch.tensor([encoding.ids], dtype=torch.long)
        words: list[list[Piece]] = []
        begins = self.model.word_starts(ids, torch.ones_like(ids))[0].tolist()
        for piece, offsets, is_first in zip(encoding.ids, encoding.offsets, begins):
            if is_first or not words:
                words.append([])
            words[-1].append(Piece(piece, *offsets))
        return words

    def _by_subword(self, found: _Text, path: list[int], scores: list[float]) -> Iterator[Json]:
        labels = self.model.config.labels
        inside = self.model._inside_labels()
        for word, label, score in zip(found.words, path, scores):
            for n, piece in enumerate(word.pieces):
                name = labels[inside[label] if n else label]
                token = self.tokenizer.convert_ids_to_tokens(piece.id)
                if piece.id == self.tokenizer.unk_token_id:
                    token = found.text[piece.start : piece.end]
                place = {"index": word.place + n, "word": token, "start": piece.start, "end": piece.end}
                yield {"entity": name, "score": score} | place

    def _by_entity(self, found: _Text, path: list[int], scores: list[float]) -> Iterator[Json]:
        labels = self.model.config.labels
        tags = [labels[label] for label in path]
        runs = [list(run) for outside, run in groupby(range(len(tags)), lambda t: tags[t] == OUTSIDE) if outside]
        spans = self.model.tagging.spans(tags) + [(run[0], run[-1] + 1, OUTSIDE) for run in runs]
        for begin, end, kind in sorted(spans):
            last = found.words[end - 1].pieces[-1].end
            text = found.text[found.words[begin].pieces[0].start : last].lstrip()
            score = sum(scores[begin:end]) / (end - begin)
            yield {"entity_group": kind, "score": score, "word": text, "start": last - len(text), "end": last}


def register_pipeline() -> None:
    SUPPORTED_TASKS["token-classification"]["impl"] = CRFPipeline
