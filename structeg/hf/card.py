"""The model card of an exported tagger."""

import json
import textwrap

import yaml

from structeg.models.tagger.model import Tagger
from structeg.version import __version__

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
    """As an indented block of JSON values, in which users' names can be no markup."""
    lines = (
        f"{name}: {json.dumps(value, ensure_ascii=not repr(value).isprintable())}" for name, value in values.items()
    )
    return textwrap.indent("\n".join(lines), "    ") + "\n"
