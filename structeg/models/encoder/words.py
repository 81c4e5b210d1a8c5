"""The encoder as the built-in models use it: from sentences to a vector for each word."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from structeg.arrays import Array, ranges, starts_of
from structeg.errors import InputError
from structeg.io import files
from structeg.io.sentences import InDocument
from structeg.io.state import Damaged, ModelState, require
from structeg.kernels.processors import has_bfloat16
from structeg.linear.matrix import MANY_INPUTS, as_floats, as_stored
from structeg.linear.word_vectors import PieceVectors
from structeg.models.encoder import network as networks
from structeg.models.encoder.network import Frame, Subwords, Window, encode_windows

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Words = Sequence[Sequence[str]]
LONGEST_WINDOW = 512
_SQUARED_NORM = 64.0  # On average; about twice that of a token's sparse features.
_SAMPLE = 200  # sentences, for the centre and the scale
_MANY_WORDS = 2000
_CHECKSUM_BYTES = 4
_PROBE = ["The", "parcel", "came", "early"]


class Encoder(nn.Module):
    """A word's vector is the mean of some `layers` at its first subword, centred and scaled.

    With `last_subword`, that of its last subword stands beside it. `layers` of None are the last four.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self, network: "PreTrainedModel", subwords: Subwords, window: int, layers: list[int] | None, last_subword: bool
    ) -> None:
        super().__init__()
        self.network = network.float().eval()
        self.subwords = subwords
        self.frame = Frame(window, subwords.before, subwords.after)
        self.last_subword = last_subword
        states = self._probe()
        self.layers = networks.last_layers(len(states)) if layers is None else layers
        self.width: int = states[-1].shape[-1]  # of one subword's vector
        self.size = self.width * (1 + last_subword)
        self.scales_dimensions = True  # whether each has a scale of its own
        self.stored_as = "int16"  # the type of `training_vectors`
        self.half_precision = False  # whether to compute in bfloat16
        self.auto_bfloat16 = False  # whether it does so by itself for many words, on a processor that is faster with it
        self.cache: Path | None = None  # the folder for `training_vectors`
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    @classmethod
    def load(cls, name: str, last_subword: bool = False) -> Self:
        """Load an encoder from the Hugging Face Hub or a folder. `adapt` is still to be called."""
        transformers = networks.quiet_transformers()
        with networks.loading(name):
            network, loaded = transformers.AutoModel.from_pretrained(
                name, output_loading_info=True, **networks.NO_HUB_CODE
            )
            tokenizer = networks.load_tokenizer(name, add_prefix_space=True)
            subwords = Subwords.of(name, tokenizer)
            networks.check_loaded(name, network, loaded)
            assert tokenizer is not None
            window = networks.longest_input(network, min(tokenizer.model_max_length, LONGEST_WINDOW))
            return cls(network, subwords, window, None, last_subword)

    def adapt(self, layers: Sequence[int] | None = None, middle: bool = False) -> Self:
        """Suit the tokenizer and the layers to the model's family, or take the user's `layers`."""
        self.subwords.restore_spaces()
        states = self._probe()
        for layer in layers or ():
            if not -len(states) <= layer < len(states) or states[layer].shape != states[-1].shape:
                raise InputError(f"this encoder has no layer {layer} for each subword; its last is {len(states) - 1}")
        self.layers = [layer % len(states) for layer in layers] if layers else networks.default_layers(states, middle)
        return self

    def forward(self, sentences: Words) -> Tensor:
        """Return the vectors [words, size] of all the sentences' words."""
        out = self.centre.new_zeros(sum(map(len, sentences)), self.size).view(-1, self.width)
        for slots, vectors in self._encoded(sentences):
            out = out.index_copy(0, torch.tensor(slots, device=out.device), vectors)
        return out.view(-1, self.size)

    def vectors(self, sentences: Words) -> Array:
        """Return the words' vectors as an array, without dropout."""
        out = np.empty((sum(map(len, sentences)), self.size), np.float32)
        self.fill(out, np.arange(len(out)), sentences, quiet=True)
        return out

    @torch.no_grad()
    def fill(self, out: Array, rows: Array, sentences: Words, quiet: bool = False) -> None:
        """Write the words' vectors to these rows, with a progress bar on a terminal."""
        self.eval()
        sides = self.size // self.width
        by_side = out.reshape(len(out), sides, self.width)
        with tqdm(total=len(rows), desc="Encoding", unit="word", disable=quiet or None, leave=False) as bar:
            for slots, vectors in self._encoded(sentences):
                words, side = np.divmod(slots, sides)
                by_side[rows[words], side] = as_stored(vectors.numpy(force=True), out.dtype)
                bar.update(np.count_nonzero(side == 0))

    def training_vectors(self, sentences: Words) -> Array:
        """Set the centre and scale by these sentences. Their vectors are mapped from the cache, if there is one."""
        self.standardise([list(words) for words in sentences[:: max(1, len(sentences) // _SAMPLE)]])
        vectors = self._stored(sentences, np.dtype(self.stored_as))
        return vectors if vectors.size >= MANY_INPUTS else as_floats(vectors)  # Few are not worth another kernel.

    # Saving and loading.

    def state(self, weights: Mapping[str, Array] | None = None) -> ModelState:
        """Return the saved state, with these `weights` in place of its own if those are spread over processes."""
        config = json.loads(self.network.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        settings = {"config": config, "window": self.frame.size, "unknown": self.subwords.unknown}
        if weights is None:
            weights = {name: tensor.contiguous().numpy(force=True) for name, tensor in self.state_dict().items()}
        arrays = {name: np.atleast_1d(array) for name, array in weights.items()}
        arrays["tokenizer"] = np.frombuffer(self.subwords.tokenizer.to_str().encode(), np.uint8)
        return ModelState(settings | {"layers": self.layers, "last_subword": self.last_subword}, arrays)

    def load_arrays(self, arrays: dict[str, Array]) -> None:
        self.load_state_dict({name: torch.tensor(arrays[name]).view(t.shape) for name, t in self.state_dict().items()})

    def equals(self, state: ModelState, weights_too: bool) -> bool:
        """Tell whether a saved encoder makes its vectors as this one does; and has its weights, unless it was tuned."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer(state.arrays["tokenizer"].tobytes())  # as today's library writes it
        present = self.state()
        # A pooler's weights may be random.
        names = [name for name in present.arrays if name.startswith("network.") and ".pooler." not in name]
        return (
            tokenizer.to_str() == self.subwords.tokenizer.to_str()
            and _usable_window(self.network, state.settings["window"]) == self.frame.size
            and state.settings["layers"] in (None, self.layers)
            and (
                not weights_too
                or all(np.array_equal(present.arrays[name], state.arrays.get(name, ())) for name in names)
            )
        )

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        """Make the encoder from a saved state, and check that it works."""
        transformers = networks.quiet_transformers()
        from tokenizers import Tokenizer

        try:
            config = transformers.AutoConfig.for_model(**state.setting("config", dict))
            require(getattr(config, "num_hidden_layers", 0) < len(state.arrays), "it has too many layers")
            with torch.device("meta"):  # A damaged size must not be allocated.
                sizes = networks.from_config(config).state_dict()
            for name, tensor in sizes.items():
                require(state.arrays[f"network.{name}"].size == tensor.numel(), f"{name} does not fit its config")
            network = networks.from_config(config)
            tokenizer = Tokenizer.from_buffer(state.array("tokenizer", np.uint8, None).tobytes())
            subwords = Subwords(tokenizer, state.setting("unknown", int))
            window = _usable_window(network, state.setting("window", int))
            require(len(subwords.before + subwords.after) < window, "its window does not fit")
            require(0 <= subwords.unknown < max(tokenizer.get_vocab_size(), 1), "it has no such unknown token")
            layers: list[int] | None = state.setting("layers", list[int] | None)
            encoder = cls(network, subwords, window, layers, state.setting("last_subword", bool))
            encoder.load_arrays(state.arrays)
            require(np.isfinite(encoder.vectors([["a"]])).all(), "its vectors are not finite")
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The model classes raise many kinds, and a tokenizer's panic is no Exception.
            raise Damaged(f"its encoder does not work ({' '.join(str(error).split())})") from None
        if state.settings["window"] == -1:
            logging.getLogger("structeg").warning("this model was trained on faulty vectors; train it again")
        return encoder

    # Internals.

    @torch.no_grad()
    def _probe(self) -> Sequence[Tensor]:
        (words,) = self.subwords.pieces([_PROBE])
        ids = [piece.id for word in words for piece in word]
        window = next(self.frame.windows(ids, np.zeros(1, int), np.zeros(1, int)))
        framed = torch.tensor([window.ids], device=self.network.device)
        return networks.hidden_states(self.network, framed, torch.ones_like(framed))

    def standardise(self, sentences: Words) -> None:
        """Set the centre and the scale by these sentences, so that no dimension has over twice the median variance."""
        self.centre.zero_()
        self.scale.fill_(1.0)
        sample = torch.from_numpy(self.vectors(sentences))
        if not sample.isfinite().all():
            raise InputError("the encoder's vectors are not finite numbers; its weights may be damaged")
        variances = sample.var(0, correction=0)
        squares = 1 / (variances + variances.median() + 1e-12) if self.scales_dimensions else torch.ones_like(variances)
        self.centre.copy_(sample.mean(0))
        self.scale.copy_((squares * _SQUARED_NORM / (squares * variances).sum().clamp(min=1e-6)).sqrt())
        if self.scales_dimensions and not variances.any():  # One word gives no scale.
            self.scale.fill_(1.0)

    def _stored(self, sentences: Words, dtype: np.dtype) -> Array:
        """Return the sentences' vectors in this type, from the cache's file if there is a cache."""
        shape = sum(map(len, sentences)), self.size
        rows = np.arange(shape[0])
        if self.cache is None:
            self.fill(vectors := np.empty(shape, dtype), rows, sentences)
            return vectors
        settings, arrays = self.state()
        places = [(words.begin, len(words.document.words)) for words in sentences if isinstance(words, InDocument)]
        checksums = [zlib.crc32(array.data) for name, array in arrays.items() if ".pooler." not in name]
        identity = json.dumps([settings, checksums, self.half_precision, sentences, places])
        path = self.cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.{dtype.name}"
        size = dtype.itemsize * shape[0] * shape[1]
        if not _is_whole(path, size):
            with files.replacing(path, files.NAMED_BY_US) as file:
                files.reserve(file, size)
                self.fill(vectors := np.memmap(file.name, dtype, "r+", shape=shape), rows, sentences)
                file.write(_checksum(vectors))
        return np.memmap(path, dtype, "c", shape=shape)

    def _windows(self, sentences: Words) -> Iterator[Window]:
        """Give the sentences' windows. A slot is a word's number; with `last_subword`, twice that, plus 0 or 1."""
        lengths = np.array([len(words) for words in sentences], np.int64)
        begins = np.array([words.begin if isinstance(words, InDocument) else 0 for words in sentences], np.int64)
        bases = starts_of(lengths)
        texts = [words.document.words if isinstance(words, InDocument) else words for words in sentences]
        sharing: dict[int, list[int]] = {}  # The sentences of one document are encoded together.
        for number, text in enumerate(texts):
            sharing.setdefault(id(text), []).append(number)
        for members, words in zip(sharing.values(), self.subwords.pieces([texts[n] for n, *_ in sharing.values()])):
            starts = starts_of([len(word) for word in words])
            of_members = ranges(begins[members], lengths[members])
            places = starts[of_members]
            slots = ranges(bases[members], lengths[members])
            if self.last_subword:
                places = np.concatenate([places, starts[of_members + 1] - 1])
                slots = np.concatenate([2 * slots, 2 * slots + 1])
            yield from self.frame.windows([piece.id for word in words for piece in word], places, slots)

    def _encoded(self, sentences: Words) -> Iterator[tuple[list[int], Tensor]]:
        """Give slots and their centred and scaled vectors, a batch of windows at a time."""
        device = self.centre.device
        centres = self.centre.view(-1, self.width)
        scales = self.scale.view(-1, self.width)

        is_bulk = self.auto_bfloat16 and device.type == "cpu" and sum(map(len, sentences)) >= _MANY_WORDS
        half_precision = self.half_precision or (is_bulk and has_bfloat16())

        def averaged(ids: Tensor, attention_mask: Tensor) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=half_precision):
                states = networks.hidden_states(self.network, ids, attention_mask)
            return networks.mean_of_layers(states, self.layers, ids.shape[1])

        for slots, states in encode_windows(averaged, self._windows(sentences), device):
            side = torch.tensor(slots, device=device) % len(centres)
            yield slots, (states - centres[side]) * scales[side]


def piece_vectors(name: str) -> PieceVectors:
    """Make word vectors of an encoder's tokenizer and its table of pieces. The encoder does not run."""
    transformers = networks.quiet_transformers()
    with networks.loading(name):
        network, loaded = transformers.AutoModel.from_pretrained(name, output_loading_info=True, **networks.NO_HUB_CODE)
        subwords = Subwords.of(name, networks.load_tokenizer(name, add_prefix_space=True))
        networks.check_loaded(name, network, loaded)
        embeddings = network.get_input_embeddings().weight.float().numpy(force=True)
    subwords.restore_spaces()
    if max(subwords.tokenizer.get_vocab().values()) >= len(embeddings):
        raise InputError(f"the tokenizer of {name!r} has more pieces than its table")
    return PieceVectors.of(subwords.tokenizer, embeddings)


def _is_whole(path: Path, size: int) -> bool:
    """Tell whether a file of the cache has so many bytes of vectors, and then their checksum."""
    if not path.is_file() or path.stat().st_size != size + _CHECKSUM_BYTES:
        return False
    contents = np.memmap(path, np.uint8, "r")
    return _checksum(contents[:size]) == contents[size:].tobytes()


def _checksum(vectors: Array) -> bytes:
    return zlib.crc32(vectors.data).to_bytes(_CHECKSUM_BYTES)


def _usable_window(network: "PreTrainedModel", saved: int) -> int:
    """Mend a saved window. The first release had −1 for relative positions, and too many for shifted ones."""
    require(saved <= LONGEST_WINDOW, "its window does not fit")
    return networks.longest_input(network, LONGEST_WINDOW if saved == -1 else saved)
