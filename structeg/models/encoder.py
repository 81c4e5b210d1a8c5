"""A Hugging Face encoder that gives each word a vector."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io import files
from structeg.io.state import Damaged, ModelState, require

Words = Sequence[Sequence[str]]
_BATCH_TOKENS = 2048
_LONGEST_WINDOW = 512
_LAYERS = 4  # The last layers are averaged, since the very last is tuned to pretraining.
_SQUARED_NORM = 64.0  # On average; about twice that of a token's sparse features.


class _Window(NamedTuple):
    ids: list[int]
    places: list[int]  # of the words' first subwords, in `ids`
    words: list[int]  # their numbers among all words


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("an encoder needs the transformers extra: pip install 'structeg[transformers]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _network(config: object) -> nn.Module:
    return _transformers().AutoModel.from_config(config, trust_remote_code=False, attn_implementation=None)


class Encoder(nn.Module):
    """A word's vector is that of its first subword, centred and scaled. `tokenizer` is a `tokenizers.Tokenizer`."""

    centre: Tensor
    scale: Tensor

    def __init__(self, network: Any, tokenizer: Any, window: int, unknown: int) -> None:
        super().__init__()
        self.network: Any = network.float().eval()
        self.tokenizer = tokenizer
        self.window = window
        self.unknown = unknown
        self.size: int = self.network.config.hidden_size
        self.half_precision = False  # whether to compute in bfloat16
        self.cache: Path | None = None  # the folder for `training_vectors`
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(()))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # The word "[SEP]" is text.
        probe = tokenizer.encode("a")
        inner = [n for n, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._before = probe.ids[: inner[0]]
        self._after = probe.ids[inner[-1] + 1 :]

    @classmethod
    def load(cls, name: str) -> Self:
        """From the Hugging Face Hub or a folder."""
        transformers = _transformers()
        try:
            network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True, trust_remote_code=False)
            longest = min(
                tokenizer.model_max_length,
                getattr(network.config, "max_position_embeddings", _LONGEST_WINDOW),
                _LONGEST_WINDOW,
            )
            return cls(network, tokenizer.backend_tokenizer, longest, tokenizer.unk_token_id or 0)
        except Exception as error:  # The hub's clients and the model classes raise many kinds.
            cause = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"cannot load the encoder {name!r}; give a name on the Hugging Face Hub or a folder with a model and "
                f"its tokenizer ({cause})"
            ) from None

    def forward(self, sentences: Words) -> Tensor:
        """[words, size]."""
        out = self.centre.new_zeros(sum(map(len, sentences)), self.size)
        for words, vectors in self._encoded(sentences):
            out = out.index_copy(0, torch.tensor(words, device=out.device), vectors)
        return out

    def vectors(self, sentences: Words) -> Array:
        """`forward` as an array, without dropout."""
        out = np.empty((sum(map(len, sentences)), self.size), np.float32)
        self.fill(out, np.arange(len(out)), sentences, quiet=True)
        return out

    @torch.no_grad()
    def fill(self, out: Array, rows: Array, sentences: Words, quiet: bool = False) -> None:
        """Write the words' vectors to these rows, with a progress bar on a terminal."""
        self.eval()
        with tqdm(total=len(rows), desc="Encoding", unit="word", disable=quiet or None, leave=False) as bar:
            for words, vectors in self._encoded(sentences):
                out[rows[words]] = vectors.numpy(force=True)
                bar.update(len(words))

    def training_vectors(self, sentences: Words) -> Array:
        """Set the centre and scale by these sentences. Their vectors are mapped from the cache, if there is one."""
        self.centre.zero_()
        self.scale.fill_(1.0)
        sample = torch.from_numpy(self.vectors(sentences[:: max(1, len(sentences) // 200)]))
        self.centre.copy_(sample.mean(0))
        self.scale.copy_((_SQUARED_NORM / sample.var(0, correction=0).sum().clamp(min=1e-6)).sqrt())
        shape = sum(map(len, sentences)), self.size
        rows = np.arange(shape[0])
        if self.cache is None:
            self.fill(vectors := np.empty(shape, np.float32), rows, sentences)
            return vectors
        settings, arrays = self.state()
        identity = settings, [zlib.crc32(array.data) for array in arrays.values()], self.half_precision, sentences
        path = self.cache / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}.float32"
        if not path.is_file() or path.stat().st_size != 4 * shape[0] * shape[1]:
            with files.replacing(path) as file:
                files.reserve(file, 4 * shape[0] * shape[1])
                self.fill(np.memmap(file.name, np.float32, "r+", shape=shape), rows, sentences)
        return np.memmap(path, np.float32, "c", shape=shape)

    def state(self) -> ModelState:
        settings = {"config": json.loads(self.network.config.to_json_string(use_diff=False))}
        settings["config"].pop("_name_or_path", None)
        arrays = {
            name: np.atleast_1d(tensor.contiguous().numpy(force=True)) for name, tensor in self.state_dict().items()
        }
        arrays["tokenizer"] = np.frombuffer(self.tokenizer.to_str().encode(), np.uint8)
        return ModelState(settings | {"window": self.window, "unknown": self.unknown}, arrays)

    def load_arrays(self, arrays: dict[str, Array]) -> None:
        self.load_state_dict({name: torch.tensor(arrays[name]).view(t.shape) for name, t in self.state_dict().items()})

    def equals(self, state: ModelState, weights_too: bool) -> bool:
        """Whether a saved encoder has this one's tokenizer and window; and its weights, which fine-tuning changes."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer(state.arrays["tokenizer"].tobytes())  # as today's library writes it
        own = self.state()
        names = [
            name for name in own.arrays if name.startswith("network.") and ".pooler." not in name
        ]  # It may be random.
        return (
            tokenizer.to_str() == self.tokenizer.to_str()
            and state.settings["window"] == self.window
            and (not weights_too or all(np.array_equal(own.arrays[name], state.arrays.get(name, ())) for name in names))
        )

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        transformers = _transformers()
        from tokenizers import Tokenizer

        try:
            config = transformers.AutoConfig.for_model(**state.setting("config", dict))
            require(getattr(config, "num_hidden_layers", 0) < len(state.arrays), "it has too many layers")
            with torch.device("meta"):  # A damaged size must not be allocated.
                sizes = _network(config).state_dict()
            for name, tensor in sizes.items():
                require(state.arrays[f"network.{name}"].size == tensor.numel(), f"{name} does not fit its config")
            tokenizer = Tokenizer.from_buffer(state.array("tokenizer", np.uint8, None).tobytes())
            encoder = cls(_network(config), tokenizer, state.setting("window", int), state.setting("unknown", int))
            encoder.load_arrays(state.arrays)
            longest = min(getattr(config, "max_position_embeddings", _LONGEST_WINDOW), _LONGEST_WINDOW)
            require(len(encoder._before + encoder._after) < encoder.window <= longest, "its window does not fit")
            require(0 <= encoder.unknown < max(tokenizer.get_vocab_size(), 1), "it has no such unknown token")
            require(np.isfinite(encoder.vectors([["a"]])).all(), "its vectors are not finite")
        except Exception as error:  # The model classes raise many kinds.
            raise Damaged(f"its encoder does not work ({' '.join(str(error).split())})") from None
        return encoder

    def _windows(self, sentences: Words) -> Iterator[_Window]:
        """Windows overlap by half, and a word comes from the one in which it has most context."""
        capacity = self.window - len(self._before) - len(self._after)
        texts = [[word.encode(errors="replace").decode() for word in words] for words in sentences]
        encodings = self.tokenizer.encode_batch(texts, is_pretokenized=True, add_special_tokens=False)
        for words, encoding, base in zip(sentences, encodings, starts_of([len(words) for words in sentences]).tolist()):
            pieces: list[list[int]] = [[] for _ in words]
            for piece, word in zip(encoding.ids, encoding.word_ids):
                pieces[word].append(piece)
            pieces = [word or [self.unknown] for word in pieces]
            ids = [piece for word in pieces for piece in word]
            firsts = starts_of([len(word) for word in pieces])[:-1]
            stride = max(capacity // 2, 1)
            begins = np.clip((firsts - capacity // 4) // stride * stride, 0, max(len(ids) - capacity, 0))
            for begin in dict.fromkeys(begins.tolist()):
                chosen = np.flatnonzero(begins == begin)
                places = firsts[chosen] - begin + len(self._before)
                yield _Window(
                    self._before + ids[begin : begin + capacity] + self._after,
                    places.tolist(),
                    (base + chosen).tolist(),
                )

    def _encoded(self, sentences: Words) -> Iterator[tuple[list[int], Tensor]]:
        """Word numbers and their vectors, from batches of windows of like length."""
        windows = sorted(self._windows(sentences), key=lambda window: len(window.ids))
        device = self.centre.device
        network = (
            self.network.get_encoder() if getattr(self.network.config, "is_encoder_decoder", False) else self.network
        )
        while windows:
            width = len(windows[-1].ids)
            batch = [windows.pop() for _ in range(min(len(windows), max(1, _BATCH_TOKENS // width)))]
            ids = torch.tensor([window.ids + [-1] * (width - len(window.ids)) for window in batch], device=device)
            with torch.autocast(device.type, torch.bfloat16, enabled=self.half_precision):
                outputs = network(
                    input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_hidden_states=True
                )
            places = [row * width + place for row, window in enumerate(batch) for place in window.places]
            states = torch.stack(
                [layer.flatten(0, 1)[places].float() for layer in outputs.hidden_states[1:][-_LAYERS:]]
            )
            yield [word for window in batch for word in window.words], (states.mean(0) - self.centre) * self.scale
