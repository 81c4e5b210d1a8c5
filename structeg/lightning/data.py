"""Data modules that turn labelled text into batches for a user's network."""

import json
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Sampler

from structeg.errors import InputError, as_whole
from structeg.io.files import PathLike
from structeg.io.formats import FORMATS
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.io.sentences import Sentence
from structeg.io.state import Json, ModelState
from structeg.lightning.encoder import WordEncoder, subwords_for
from structeg.lightning.packages import LightningDataModule
from structeg.lightning.trainer_state import trainer_seed
from structeg.models.base import Model
from structeg.models.checksums import rare_checksums
from structeg.models.custom.examples import LikeLengths, TextExamples, WithoutHeldOut
from structeg.models.custom.model import NetworkModel, restored_features, saved_features
from structeg.models.custom.nested import NetworkNestedTagger
from structeg.models.custom.parsers import NetworkDependencyParser, NetworkSpanParser
from structeg.models.custom.tagger import NetworkTagger
from structeg.models.custom.vocabulary import Vocabulary
from structeg.models.labelling import Details, label, sentence_batches
from structeg.models.options import ModelOptions, check_model_options
from structeg.models.reading import DataOptions, DataReader
from structeg.models.tagger.build import read_word_vectors
from structeg.nn.sparse import SparseLinear
from structeg.structures.nested.corpus import FACTORS
from structeg.text.rules import Rules
from structeg.training.build import build_inputs, training_set_from
from structeg.training.options import RunOptions

Source = Any  # a path, a corpus by name, or examples in any form that `structeg.fit` takes
_SAMPLE = 200  # sentences, by which a `WordEncoder` scales its vectors


class TextDataModule(LightningDataModule):
    """This is what `TaggingDataModule` and `ParsingDataModule` share. Its `model` makes the batches."""

    model: NetworkModel
    sizes: ClassVar[tuple[str, ...]] = (
        "labels", "num_labels", "num_words", "num_characters", "vectors", "vector_size",
    )  # fmt: skip

    @property
    def labels(self) -> list[str]:
        """The labels' names, by number."""
        return list(self.model.arguments()["labels"])

    @property
    def num_labels(self) -> int:
        """The number of labels."""
        return len(self.labels)

    @property
    def num_words(self) -> int:
        """The rows of an embedding for `words`, with those for padding and for the unknown word."""
        return self.model.arguments()["num_words"]

    @property
    def num_characters(self) -> int:
        """The rows of an embedding for `characters`."""
        return self.model.arguments()["num_characters"]

    @property
    def vectors(self) -> Tensor | None:
        """The pretrained `word_vectors` [num_words, D], with zeros for a word that has none; or None without any."""
        return self.model.arguments()["vectors"]

    @property
    def encoder(self) -> str | None:
        """The name of the encoder whose subwords the batches have."""
        return self.model.encoder_name

    @property
    def vector_size(self) -> int:
        """The size of the encoder's vectors, or 0 without one."""
        return self.model.vector_size

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike,
        val: Source = None,
        test: Source = None,
        batch_size: int = 32,
        predict: str | None = None,
    ) -> Self:
        """Return a data module for new data, with a checkpoint's features. It has no training data."""
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True, mmap=True)
        saved = checkpoint.get("eg_module", {}).get("features") or checkpoint.get(cls.__qualname__, {}).get("features")
        if saved is None:
            raise InputError(f"{checkpoint_path} was not trained on a {cls.__name__}")
        data = cls.__new__(cls)
        data._begin(DataReader(), batch_size, 0, {"val": val, "test": test, "predict": predict})
        data.model = restored_features(saved)
        return data

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None:
            modules = list(self.trainer.lightning_module.modules())
            has_attributes = any(isinstance(module, SparseLinear) for module in modules)
            for encoder in modules:
                if isinstance(encoder, WordEncoder):
                    sentences = self._sentences_of("train")
                    sample = [sentence.words for sentence in sentences[:: max(len(sentences) // _SAMPLE, 1)]]
                    encoder.prepare(self.model.subwords, sample, has_attributes)

    def train_dataloader(self) -> DataLoader:
        """Return the training batches, each of sentences of like length, in a new order for each epoch."""
        examples: TextExamples | WithoutHeldOut = self._examples_of("train")
        module = None if self.trainer is None else self.trainer.lightning_module
        if self._data["val"] is None and getattr(module, "_needs_held_out", False):
            examples = WithoutHeldOut(self._examples_of("train"), self.batch_size)
        order: Sampler[int] = RandomSampler(examples)
        if (trainer := self.trainer) is not None:  # This one's order follows from the epoch, also after a resume.
            order = DistributedSampler(examples, trainer.world_size, trainer.global_rank, seed=trainer_seed())
        return DataLoader(examples, batch_sampler=LikeLengths(order, self.batch_size, False), **self._loading())

    @property
    def val_dataloader(self) -> Callable[[], DataLoader] | None:  # type: ignore[override]
        """The hook for the dev data, or None without any, since Lightning warns of an empty loader."""
        return None if self._data["val"] is None else lambda: self._in_order("val")

    def test_dataloader(self) -> DataLoader:
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader:
        return self._in_order("test" if self._data["predict"] is None else "predict")

    def transfer_batch_to_device(self, batch: object, device: torch.device, dataloader_idx: int) -> object:
        """Move a batch, but leave its `lengths` on the CPU, where packing a sequence needs them.

        DDP and FSDP would move any tensor again, so our modules get them as an array and make the tensor themselves.
        """
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if not isinstance(batch, dict) or "lengths" not in batch:
            return moved
        is_wrapped = self._has_our_module() and self.trainer is not None and self.trainer.world_size > 1
        return moved | {"lengths": batch["lengths"].numpy() if is_wrapped else batch["lengths"]}

    def state_dict(self) -> Json:
        """Return the features for a checkpoint, unless the module is one that saves them itself."""
        return {} if self._has_our_module() else {"features": saved_features(self.model)}

    def load_state_dict(self, state_dict: Json) -> None:
        if "features" in state_dict:
            self._adopt(restored_features(state_dict["features"]))

    def _adopt(self, model: NetworkModel) -> None:
        """Take over a trained module's features, which differ from these if the data has changed since."""
        present, other = self.model.features_state(), model.features_state()
        if model.vocabulary is None:  # Those of an earlier release have none, and may still be these.
            present, other = _without_vocabulary(present), _without_vocabulary(other)
        has_same_arrays = all(np.array_equal(array, other.arrays.get(key, ())) for key, array in present.arrays.items())
        if json.dumps(present.settings) != json.dumps(other.settings) or not has_same_arrays:
            self.model = model
            self._examples.clear()

    def _has_our_module(self) -> bool:
        return self.trainer is not None and hasattr(self.trainer.lightning_module, "_as_model")

    def _check_names(self, options: Json) -> None:
        if unknown := options.keys() - {*LAYOUT_OPTIONS, "encoding"}:
            raise InputError(f"{type(self).__name__} has no option {', '.join(sorted(unknown))}")

    def _begin(self, reader: DataReader, batch_size: int, num_workers: int, data: Json) -> None:
        """Check and keep what every data module takes. `data` has the sources of all but the training data."""
        super().__init__()
        self.batch_size = as_whole("batch_size", batch_size)
        self.num_workers = as_whole("num_workers", num_workers, 0)
        self._text_reader = reader
        is_raw = reader.given.get("format") == "raw"  # Such text has no labels, so the option is for new text alone.
        self._reader = replace(reader, given=reader.given | {"format": None}) if is_raw else reader
        self._data = data | {"train": None}
        self._sentences: dict[str, Sequence[Sentence]] = {}
        self._examples: dict[str, TextExamples] = {}

    def _learn_words(self, sentences: Sequence[Sentence], word_vectors: str | None, encoder: str | None) -> None:
        """Give the model a vocabulary, and any encoder's tokenizer."""
        self._sentences["train"] = sentences
        if isinstance(sentences[0].inputs[0], Mapping):
            if word_vectors is not None or encoder is not None:
                raise InputError("an encoder or word_vectors need words, and this data has attributes in their place")
            return
        pretrained = read_word_vectors(word_vectors and os.fspath(word_vectors), self._reader.encoding)
        self.model.vocabulary = Vocabulary.learn((sentence.words for sentence in sentences), pretrained)
        if encoder is not None:
            self.model.encoder_name = os.fspath(encoder)
            self.model.subwords, self.model.vector_size = subwords_for(encoder)

    def _sentences_of(self, split: str) -> Sequence[Sentence]:
        if split not in self._sentences:
            data = self._data[split]
            if data is None:
                raise InputError(f"this {type(self).__name__} has no {split} data")
            if split == "predict":
                self._sentences[split] = self._new_sentences(data)
            else:
                self._sentences[split] = self._reader.held_out(self.model, data, name=split)
        return self._sentences[split]

    def _new_sentences(self, source: str) -> list[Sentence]:
        readers = self._text_reader.unlabelled(self.model, source)
        batches = (batch for reader in readers for batch in sentence_batches(self.model, reader, Rules()))
        if not (found := [sentence for batch in batches for sentence in batch if sentence.length]):
            raise InputError(f"{source}: there are no sentences")
        return found

    def _write_predictions(self, model: Model) -> None:
        """Label the file to predict, and write it to standard output as `structeg label` does."""
        if (source := self._data["predict"] or self._data["test"]) is None:
            raise InputError("name the file to label as the data's predict")
        label(model, self._text_reader, source, Details(rules=model.rules))

    def _examples_of(self, split: str) -> TextExamples:
        if split not in self._examples:
            sentences = self._sentences_of(split)
            self._examples[split] = self.model.prepare([sentence.inputs for sentence in sentences])
            if split != "predict":
                self._examples[split].add_gold(gold := self.model.gold_of(sentences))
                if split == "train" and not gold.is_whole.all():
                    raise InputError("the data has changed since the checkpoint, and has new or incomplete labels")
        return self._examples[split]

    def _in_order(self, split: str) -> DataLoader:
        return DataLoader(self._examples_of(split), batch_size=self.batch_size, **self._loading())

    def _loading(self) -> Json:
        """Return the options of every loader. Pinned batches reach a GPU without making it wait."""
        is_on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        workers = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        return workers | {"collate_fn": _as_it_is, "pin_memory": is_on_gpu}


class TaggingDataModule(TextDataModule):
    """Reads whatever `structeg.fit` reads for a tagger, and makes the same features.

    A batch is a dict. `words` [B,T] and `characters` [B,T,L] are numbers, where 0 pads and 1 is unknown. A word that
    training sees only once is unknown, so that the unknown word trains. `attributes` [B,T,F] are for
    `structeg.nn.SparseLinear`. `mask` [B,T] is true at the words, and `lengths` [B] stay on the CPU. `labels` [B,T] has
    −100 for padding and for unknown tags. If the rows have weights, it also has `weight` [B].

    With an encoder it has `input_ids` and `attention_mask`. T then counts subwords, and a word stands at its first one.
    With `nested`, T still counts words, and `firsts` [B,T] has the place of each word's first subword.

    The data's sizes are there at once. A checkpoint holds the features, so `load_from_checkpoint` gives the sizes
    without the training data.

    Args:
        train: a path, a corpus by name, examples in memory, or a list of such sources.
        val: dev data: one such source.
        test: the same.
        batch_size: sentences in a batch. Those of a training batch have like lengths.
        predict: a file of new text, in any form that `label` reads; by default the test data. `Trainer.predict` gives
            the tags of each of its sentences.
        nested: whether entities may lie in one another. `labels` are then [B,T,max_width], for `NestedSpans`.
        max_width: as `--model.max_width`, for nested entities.
        word_vectors: as `--model.word_vectors`. All the words of the file get numbers, or all that are one piece.
        features: as `--model.features`.
        lexicons: as `--model.lexicons`.
        patterns: as `--model.patterns`.
        rules: as `--model.rules`. The module's `tagger` obeys them.
        min_count: how often an attribute must occur.
        context: as `--model.context`.
        encoder: a Hugging Face encoder's name or folder. Only its tokenizer and its config are loaded.
        num_workers: the processes that load batches.
        options: any of `--data.*`, such as `format` and `label_column`. The format `raw` applies to `predict` alone.
    """

    sizes = (*TextDataModule.sizes, "num_attributes", "max_width")

    def __init__(
        self,
        train: Source,
        val: Source = None,
        test: Source = None,
        batch_size: int = 32,
        *,
        predict: str | None = None,
        nested: bool = False,
        max_width: int | None = None,
        word_vectors: str | None = None,
        features: str = "default",
        lexicons: list[str] | dict[str, list[str] | str] | None = None,
        patterns: dict[str, str] | None = None,
        rules: dict[str, dict[str, Any]] | str | None = None,
        min_count: int = 1,
        context: bool | None = None,
        encoder: str | None = None,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        self._check_names(options)
        self._begin(
            DataOptions(**options).reader(), batch_size, num_workers, {"val": val, "test": test, "predict": predict}
        )
        chosen = ModelOptions(
            task="nested" if nested else "tagger",
            features=features,
            lexicons=lexicons,
            patterns=patterns,
            rules=rules,
            min_count=as_whole("min_count", min_count),
            context=context,
            max_width=max_width,
        )
        check_model_options(chosen)
        data = self._reader.training(chosen.kind, train)
        if FORMATS[str(data.layout.format)].has_vectors:
            raise InputError(
                f"{data.origin.name} holds a signal, and TaggingDataModule reads tokens; give a DataLoader"
            )
        built = training_set_from(chosen, RunOptions(), self._reader, data, None)
        self.model, gold = (NetworkNestedTagger if nested else NetworkTagger).of(built)
        self._learn_words(built.sentences, word_vectors, encoder)
        self._examples["train"] = examples = self.model.examples_of([sentence.inputs for sentence in built.sentences])
        examples.add_attributes(built.scorer.matrix, FACTORS if nested else 1)
        examples.add_gold(gold)

    @property
    def num_attributes(self) -> int:
        """The rows of a `SparseLinear` for `attributes`."""
        return self.model.sizes()["num_attributes"]

    @property
    def max_width(self) -> int | None:
        """The tokens of the widest nested entity, or None for tags."""
        return self.model.sizes().get("max_width")


class ParsingDataModule(TextDataModule):
    """Reads dependency trees from CoNLL-U, or constituents from bracketed trees, as the built-in parsers do.

    A batch has `words`, `characters`, `mask` and `lengths`, as `TaggingDataModule`'s has. `tags` [B,T] are parts of
    speech from 1, which the module's own tagger predicts, in training too. With an encoder it has `input_ids`,
    `attention_mask`, and `firsts` [B,T] with the place of each word's first subword.

    For dependencies, `labels` are [B,T,2] with each word's head and relation. The scorer returns a `DependencyTree` or
    a `SpanningTree` of arcs [B,T,T,num_labels]. For constituents, `labels` are [B,T,T] with the binarised tree. The
    scorer returns a `SpanTree` of spans [B,T,T,num_labels] with `empty_label=0`.

    Args:
        train: a path, a corpus by name, examples in memory, or a list of such sources.
        val: dev data: one such source.
        test: the same.
        batch_size: sentences in a batch. Those of a training batch have like lengths.
        predict: a file of new text, in any form that `label` reads; by default the test data.
        projective: whether crossing arcs are lifted, as a `DependencyTree` needs. Give False for a `SpanningTree`.
        max_length: longer sentences do not train the network.
        word_vectors: as `--model.word_vectors`. All the words of the file get numbers, or all that are one piece.
        encoder: a Hugging Face encoder's name or folder. Only its tokenizer and its config are loaded.
        num_workers: the processes that load batches.
        options: any of `--data.*`, such as `label_column`. The format `raw` applies to `predict` alone.
    """

    sizes = (*TextDataModule.sizes, "num_tags")

    def __init__(
        self,
        train: Source,
        val: Source = None,
        test: Source = None,
        batch_size: int = 32,
        *,
        predict: str | None = None,
        projective: bool = True,
        max_length: int = 200,
        word_vectors: str | None = None,
        encoder: str | None = None,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        self._check_names(options)
        self._begin(
            DataOptions(**options).reader(), batch_size, num_workers, {"val": val, "test": test, "predict": predict}
        )
        train = train if isinstance(train, str | os.PathLike | Sized) else list(train)
        has_brackets = self._reader.holds_brackets(train)
        chosen = ModelOptions(task="parser" if has_brackets else "dependency", max_length=max_length)
        chosen.projective = projective or has_brackets
        check_model_options(chosen)
        data = self._reader.training(chosen.kind, train)
        given = build_inputs(chosen, RunOptions(), self._reader, data)
        parser, tagged, gold = (NetworkSpanParser if has_brackets else NetworkDependencyParser).build(given)
        parser.layout = data.layout
        parser.checksums = rare_checksums(gold.sentences)
        self.model = parser
        self._learn_words(gold.sentences, word_vectors, encoder)
        self._examples["train"] = parser.prepare_tagged(tagged)
        self._examples["train"].add_gold(gold)

    @property
    def num_tags(self) -> int:
        """The rows of an embedding for `tags`, with the one for padding."""
        return self.model.sizes()["num_tags"]


def _as_it_is(batch: object) -> object:
    return batch


def _without_vocabulary(state: ModelState) -> ModelState:
    newer = "vocabulary", "encoder_name", "checksums"
    settings = {name: value for name, value in state.settings.items() if name not in newer}
    return ModelState(settings, {name: a for name, a in state.arrays.items() if not name.startswith("vocabulary.")})
