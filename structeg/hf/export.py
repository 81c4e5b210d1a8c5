"""`structeg export`: a tagger over an encoder, as a transformers folder or an ONNX graph."""

import copy
import json
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
import yaml
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from structeg.errors import InputError
from structeg.hf.config import CRFConfig
from structeg.hf.model import CRFForTokenClassification
from structeg.models.encoder import Encoder
from structeg.models.tagger.model import Tagger
from structeg.text.tags import BARE
from structeg.version import __version__

_UNLIMITED = 10**9  # as the tokenizer's longest input, since the model makes its own windows
_INPUTS = ("input_ids", "attention_mask", "word_mask")


def write_transformers(tagger: Tagger, folder: Path) -> None:
    converted(tagger).save_pretrained(folder)
    (folder / "README.md").write_text(model_card(tagger, "transformers"), "utf-8")


def write_onnx(tagger: Tagger, folder: Path) -> None:
    if find_spec("onnxscript") is None:
        raise InputError("ONNX needs the onnx extra: pip install 'structeg[onnx]'")
    model = converted(tagger)
    assert model.tokenizer is not None
    model.set_attn_implementation("eager")
    ids = torch.full((2, min(5, model.config.window)), model.tokenizer.unk_token_id)
    sizes = {0: "batch", 1: "length"}
    with _quietly():
        try:
            program = torch.onnx.export(
                _Decoder(model).eval(),
                (ids, torch.ones_like(ids), torch.ones_like(ids)),
                input_names=_INPUTS,
                output_names=["tags", "marginals"],
                dynamic_shapes=[sizes] * len(_INPUTS),
                verbose=False,
            )
        except torch.onnx.errors.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise InputError(f"torch cannot write this encoder as ONNX ({cause})") from None
    assert program is not None
    for node in program.model.graph.all_nodes():  # They hold stack traces, with this machine's paths.
        node.metadata_props.clear()
    program.model.metadata_props.update(labels=json.dumps(tagger.labels), window=str(model.config.window))
    program.save(folder / "model.onnx")
    model.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "README.md").write_text(model_card(tagger, "onnx"), "utf-8")


def converted(tagger: Tagger) -> CRFForTokenClassification:
    """Make a transformers model with a tagger's scores. The scaling and the calibration go into its weights."""
    encoder = tagger.encoder
    assert encoder is not None
    labels = list(map(tagger.tagging.standard, tagger.labels))
    config = CRFConfig(
        encoder.network.config,
        layers=encoder.layers,
        objective=str((tagger.training or {}).get("objective", "log")),
        constrained=tagger.scores.constrained and tagger.tagging.scheme is not None,
        scheme="IO" if tagger.tagging.scheme == BARE else tagger.state_tagging.scheme,
        window=encoder.frame.size,
        cutting=asdict(tagger.layout.cutting),
        id2label=dict(enumerate(labels)),
        label2id={label: number for number, label in enumerate(labels)},
        attn_implementation=encoder.network.config._attn_implementation,
    )
    weights = torch.from_numpy(tagger.weights * tagger.sharpness)
    sizes = [tagger.token_attributes, len(tagger.labels), 1, 1, encoder.size]
    biases, transitions, (start,), (end,), dense = weights.split(sizes)
    dense = dense * encoder.scale[:, None]
    for module in encoder.network.modules():  # Otherwise the new model would initialise them.
        module._is_hf_initialized = True
    model = CRFForTokenClassification(config, encoder.network)
    model.classifier.load_state_dict({"weight": dense.T, "bias": biases.sum(0) - encoder.centre.double() @ dense})
    model.crf.load_state_dict({"transitions": transitions, "start_transitions": start, "end_transitions": end})
    model.set_tokenizer(_tokenizer(encoder))
    return model.eval()


def _tokenizer(encoder: Encoder) -> PreTrainedTokenizerFast:
    subwords = encoder.subwords
    token = subwords.tokenizer.id_to_token
    specials = [added.content for added in subwords.tokenizer.get_added_tokens_decoder().values() if added.special]
    padding = getattr(encoder.network.config, "pad_token_id", None)
    padding = padding if padding is not None and token(padding) in specials else subwords.unknown
    return PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(subwords.tokenizer),
        unk_token=token(subwords.unknown),
        pad_token=token(padding),
        extra_special_tokens=list(dict.fromkeys(specials + list(map(token, subwords.before + subwords.after)))),
        model_max_length=_UNLIMITED,
        model_input_names=["input_ids", "attention_mask"],
        add_prefix_space=bool(getattr(subwords.tokenizer.pre_tokenizer, "add_prefix_space", False)),
    )


class _Decoder(nn.Module):
    def __init__(self, model: CRFForTokenClassification) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        chain = self.model.chain(input_ids, attention_mask, word_mask=word_mask)
        return chain.argmax(), chain.marginals().emissions


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the ONNX exporter's notes, which are about its own workings."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # The bound torch<2.17 covers it.
            yield
    finally:
        logging.disable(logging.NOTSET)


_USAGE = {
    "transformers": """
```python
import structeg.hf  # pip install 'structeg[transformers]'
from transformers import pipeline

tagger = pipeline("token-classification", "path/to/this/folder", aggregation_strategy="simple")
print(tagger("Ada moved to Leeds."))
```
""",
    "onnx": """
```python
import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

session = onnxruntime.InferenceSession("model.onnx")
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
encoding = Tokenizer.from_file("tokenizer.json").encode(["Ada", "moved", "to", "Leeds", "."], is_pretokenized=True)
words = encoding.word_ids
first = [word is not None and word != before for word, before in zip(words, [None, *words])]
inputs = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask, "word_mask": first}
tags, marginals = session.run(None, {name: np.array([row], np.int64) for name, row in inputs.items()})
print([labels[tag] for tag in tags[0] if tag >= 0])
```

An input may have as many subwords as the metadata's `window` says.
""",
}
_CERTIFICATE = ("primal", "dual", "gap", "passes", "converged")


def model_card(tagger: Tagger, export_format: str) -> str:
    training = dict(tagger.training or {})
    certificate = {name: training.pop(name) for name in _CERTIFICATE if name in training}
    data = {"data": training.pop("data", "not recorded"), "sentences": training.pop("examples", "not recorded")}
    data |= {"labels": tagger.labels, "scheme": tagger.state_tagging.scheme}
    header = {"library_name": export_format, "pipeline_tag": "token-classification", "tags": ["crf", "structeg"]}
    if not certificate or training.get("solver") != "eg" or not certificate.get("dual"):
        meaning = "Its training gave no bound on the distance to the optimum."
    else:
        meaning = (
            "The optimum lies between the dual and the primal, and the gap is their difference over the primal. This "
            "covers the head, given the encoder. It says nothing about accuracy on new text."
        )
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# A CRF tagger\n\nA linear-chain CRF over an encoder, exported by structeg {__version__}.",
            _USAGE[export_format],
            f"## Data\n\n{_listed(data)}",
            f"## Options\n\n{_listed(training)}",
            f"## Certificate\n\n{meaning}\n\n{_listed(certificate)}",
        ]
    )


def _listed(values: dict[str, object]) -> str:
    """Write values as an indented block of JSON, in which users' names can be no markup."""
    lines = (
        f"{name}: {json.dumps(value, ensure_ascii=not repr(value).isprintable())}" for name, value in values.items()
    )
    return textwrap.indent("\n".join(lines), "    ") + "\n"
