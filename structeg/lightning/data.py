"""Turns tagged text into batches of attributes, and adds an encoder's vectors to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from structeg.errors import InputError, as_whole
from structeg.io.files import PathLike
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.lightning.packages import LightningDataModule
from structeg.linear.features import Features
from structeg.models.base import Model
from structeg.models.custom.model import Featuriser, TaggedExamples
from structeg.models.encoder import Encoder
from structeg.models.encoder import network as networks
from structeg.models.encoder.network import Subwords, over_windows
from structeg.models.labelling import Details, label, sentence_batches
from structeg.models.options import ModelOptions
from structeg.models.reading import DataOptions, DataReader
from structeg.models.tagger.model import Tagger
from structeg.structures.chain.corpus import Chains
from structeg.training.options import RunOptions
from structeg.training.start import build_training_set

_SAMPLE = 200  # sentences, by which a `WordEncoder` scales its vectors


class TaggingDataModule(LightningDataModule):
    """Reads whatever `structeg.fit` reads for a tagger, and makes the same features.

    A batch is a dict. `attributes` [B,T,F] are for `structeg.nn.SparseLinear`, `mask` [B,T] is true at the words, and
    `labels` [B,T] has −100 elsewhere. If the rows have weights, it also has `weight` [B]. With an encoder it has
    `input_ids` and `attention_mask`. T then counts subwords, and a word stands at its first one.

    `labels`, `num_labels`, `num_attributes` and `vector_size` are there at once. A checkpoint holds the features, so
    `load_from_checkpoint` gives those four without the training data.

    Args:
        train: a path, a corpus by name, or examples in memory.
        val: dev data, in the same forms.
        test: the same.
        batch_size: sentences in a batch.
        predict: a file of new text, in any form that `label` reads; by default the test data. `Trainer.predict` gives
            the tags of each of its sentences.
        features: as `--model.features`.
        lexicons: as `--model.lexicons`.
        min_count: how often an attribute must occur.
        context: as `--model.context`.
        encoder: a Hugging Face encoder's name or folder. Only its tokenizer and its config are loaded.
        options: any of `--data.*`, such as `format` and `label_column`. The format `raw` applies to `predict` alone.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        batch_size: int = 32,
        *,
        predict: str | None = None,
        features: str = "default",
        lexicons: list[str] | None = None,
        min_count: int = 1,
        context: bool | None = None,
        encoder: str | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - {*LAYOUT_OPTIONS, "encoding"}:
            raise InputError(f"TaggingDataModule has no option {', '.join(sorted(unknown))}")
        self._begin(DataOptions(**options).reader(), batch_size, val, test, predict)
        least = as_whole("min_count", min_count)
        model = ModelOptions(features=features, lexicons=lexicons, min_count=least, context=context)
        found = build_training_set(model, RunOptions(), self._reader, train)
        assert isinstance(found.model, Tagger) and isinstance(found.scorer.corpus, Chains)  # noqa: PT018
        if found.model.step_attributes > 1:
            raise InputError(f"{features} has templates for pairs of labels, which SparseLinear cannot score")
        self.encoder = encoder
        self.featuriser = Featuriser.of(found.model)
        if encoder is not None:
            if not isinstance(found.model.features, Features):
                raise InputError("an encoder needs words, and this data has attributes in their place")
            self.featuriser.subwords, self.featuriser.vector_size = subwords_for(encoder)
        self._sentences["train"] = found.sentences
        inputs = [sentence.inputs for sentence in found.sentences]
        gold = None if found.evidence else found.scorer.corpus.labels
        self._examples["train"] = TaggedExamples(self.featuriser, inputs, found.sentences, found.scorer.matrix, gold)

    @property
    def labels(self) -> list[str]:
        """The tags' names, by number. Give them to `structeg.nn.CRF`."""
        return [self.featuriser.state_tagging.standard(label) for label in self.featuriser.states]

    @property
    def num_labels(self) -> int:
        return len(self.featuriser.states)

    @property
    def num_attributes(self) -> int:
        return max(self.featuriser.token_attributes, 1)

    @property
    def vector_size(self) -> int:
        """The size of the encoder's vectors, or 0 without one."""
        return self.featuriser.vector_size

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike,
        val: Any = None,
        test: Any = None,
        batch_size: int = 32,
        predict: str | None = None,
    ) -> Self:
        """Return a data module for new data, with a checkpoint's features. It has no training data."""
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True, mmap=True)
        saved = checkpoint.get("eg_module", {}).get("features") or checkpoint.get(cls.__qualname__, {}).get("features")
        if saved is None:
            raise InputError(f"{checkpoint_path} was not trained on a {cls.__name__}")
        data = cls.__new__(cls)
        data._begin(DataReader(), batch_size, val, test, predict)
        data.featuriser = Featuriser.from_saved(saved)
        return data

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None:
            for encoder in self.trainer.lightning_module.modules():
                if isinstance(encoder, WordEncoder):
                    sentences = self._sentences_of("train")
                    sample = [sentence.words for sentence in sentences[:: max(len(sentences) // _SAMPLE, 1)]]
                    encoder.prepare(self.featuriser.subwords, sample)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    @property
    def val_dataloader(self) -> Callable[[], DataLoader] | None:  # type: ignore[override]
        """The hook for the dev data, or None without any, since Lightning warns of an empty loader."""
        return None if self._data["val"] is None else lambda: self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._loader("test" if self._data["predict"] is None else "predict")

    def state_dict(self) -> Json:
        """Return the features for a checkpoint, unless an `EGModule` saves them itself."""
        is_saved = self.trainer is not None and getattr(self.trainer.lightning_module, "_featuriser", None) is not None
        return {} if is_saved else {"features": self.featuriser.saved()}

    def load_state_dict(self, state_dict: Json) -> None:
        if "features" in state_dict:
            self.adopt(Featuriser.from_saved(state_dict["features"]))

    def adopt(self, featuriser: Featuriser) -> None:
        """Take over a trained module's features, which differ from these if the data has changed since."""
        present, other = self.featuriser.saved(), featuriser.saved()
        arrays = present["arrays"].items()
        if present["settings"] != other["settings"] or not all(
            torch.equal(a, other["arrays"][name]) for name, a in arrays
        ):
            self.featuriser = featuriser
            self._examples.clear()

    def _begin(self, reader: DataReader, batch_size: int, val: Any, test: Any, predict: str | None) -> None:
        super().__init__()
        self.batch_size = as_whole("batch_size", batch_size)
        self._text_reader = reader
        is_raw = reader.given.get("format") == "raw"  # Such text has no labels, so the option is for new text alone.
        self._reader = replace(reader, given=reader.given | {"format": None}) if is_raw else reader
        self._data = {"train": None, "val": val, "test": test, "predict": predict}
        self._sentences: dict[str, Sequence[Sentence]] = {}
        self._examples: dict[str, TaggedExamples] = {}

    def _sentences_of(self, split: str) -> Sequence[Sentence]:
        if split not in self._sentences:
            data = self._data[split]
            if data is None:
                raise InputError(f"this TaggingDataModule has no {split} data")
            if split == "predict":
                self._sentences[split] = self._new_sentences(data)
            else:
                self._sentences[split] = self._reader.held_out(self.featuriser, data, name=split)
        return self._sentences[split]

    def _new_sentences(self, source: str) -> list[Sentence]:
        readers = self._text_reader.unlabelled(self.featuriser, source)
        batches = (batch for reader in readers for batch in sentence_batches(self.featuriser, reader))
        if not (found := [sentence for batch in batches for sentence in batch if sentence.length]):
            raise InputError(f"{source}: there are no sentences")
        return found

    def _write_predictions(self, model: Model) -> None:
        """Label the file to predict, and write it to standard output as `structeg label` does."""
        if (source := self._data["predict"] or self._data["test"]) is None:
            raise InputError("name the file to label as the data's predict")
        label(model, self._text_reader, source, Details())

    def _loader(self, split: str) -> DataLoader:
        if split not in self._examples:
            sentences = self._sentences_of(split)
            inputs = [sentence.inputs for sentence in sentences]
            self._examples[split] = TaggedExamples(self.featuriser, inputs, () if split == "predict" else sentences)
        examples = self._examples[split]
        return DataLoader(examples, batch_size=self.batch_size, shuffle=split == "train", collate_fn=_as_it_is)


def _as_it_is(batch: object) -> object:
    return batch


class WordEncoder(nn.Module):
    """Adds `vectors` [B,T,size] to a batch of a `TaggingDataModule` that has the same `encoder`.

    The vectors are the built-in models': a mean of the last layers, centred and scaled on the training data when
    `fit` begins. A sentence past the encoder's window is encoded in windows that overlap.

    Args:
        encoder: its name on the Hugging Face Hub, or its folder.
        layers: as `--model.encoder_layers`.
    """

    is_scaled: Tensor

    def __init__(self, encoder: str, layers: list[int] | None = None) -> None:
        super().__init__()
        self.encoder = Encoder.load(encoder).adapt(layers).train()
        self.size = self.encoder.size
        self.register_buffer("is_scaled", torch.tensor(False))

    def forward(self, batch: Json) -> Json:
        if "input_ids" not in batch:
            raise InputError("the batch has no input_ids; give TaggingDataModule this encoder's name as its encoder")
        encoder = self.encoder

        def averaged(ids: Tensor, attention_mask: Tensor) -> Tensor:
            states = networks.hidden_states(encoder.network, ids, attention_mask)
            return networks.mean_of_layers(states, encoder.layers, ids.shape[1])

        states = over_windows(averaged, encoder.frame, batch["input_ids"], batch["attention_mask"])
        return {**batch, "vectors": (states - encoder.centre) * encoder.scale}

    def prepare(self, subwords: Subwords | None, sample: Sequence[Sequence[str]]) -> None:
        """Check that the data has this encoder's tokenizer, and scale the vectors by a sample, once."""
        if subwords is None or subwords.tokenizer.get_vocab() != self.encoder.subwords.tokenizer.get_vocab():
            raise InputError("TaggingDataModule and WordEncoder must have the same encoder")
        if not self.is_scaled:
            was_training = self.training
            self.encoder.standardise(list(map(list, sample)))
            self.is_scaled.fill_(True)
            self.train(was_training)


def subwords_for(name: str) -> tuple[Subwords, int]:
    """Load an encoder's tokenizer, and return it with the size of the encoder's vectors."""
    transformers = networks.quiet_transformers()
    with networks.loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        subwords = Subwords.of(name, networks.load_tokenizer(name, add_prefix_space=True))
    subwords.restore_spaces()
    return subwords, networks.hidden_size(config)
