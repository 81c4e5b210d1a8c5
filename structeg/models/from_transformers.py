"""Turns a fine-tuned token classifier of transformers into a tagger."""

import os

import numpy as np

from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.io.layout import Layout
from structeg.limits import MOST_LABELS
from structeg.linear import templates
from structeg.linear.features import Features
from structeg.models.encoder import Encoder
from structeg.models.encoder import network as networks
from structeg.models.encoder.network import Subwords
from structeg.models.encoder.words import LONGEST_WINDOW
from structeg.models.predictor import Predictor
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.text.tags import Tagging, scheme_named, tagging_of_names
from structeg.text.tokens import Cutting

_FEWEST_CHUNKS = 3
# Sentences with entities of many kinds, on which a classifier shows whether its chunks begin with B.
_PROBES = [
    "Maria Schmidt flew from Paris to New York on Monday with Air France .",
    "The German team of Siemens paid 40 dollars to John Smith in March 1998 .",
    "Aspirin did not cure his asthma , said the University of Oxford .",
]


def from_transformers(name: PathLike, *, scheme: str | None = None, device: str | None = None) -> Predictor:
    """Open a fine-tuned token classifier as a model like those of `structeg.fit`.

    A word has the logits of its first subword, and the best sequence that the scheme allows is the prediction. Texts of
    any length are cut into sentences. The confidences are the classifier's own, given that the sequence is legal.

    Args:
        name: on the Hugging Face Hub, or a folder. No code from there runs.
        scheme: in which it was trained. By default its labels and a few trial sentences decide.
        device: on which it runs, such as cuda; by default the CPU.
    """
    encoder = _classifier(os.fspath(name)).to(device or "cpu")
    names = [str(encoder.network.config.id2label[number]) for number in range(encoder.size)]
    if len(set(names)) < len(names) or len(names) > MOST_LABELS:
        raise InputError(f"{name} must have distinct labels, and {MOST_LABELS:,} at most")
    tagging = tagging_of_names(names, None if scheme is None else scheme_named(scheme))
    if scheme is None and tagging.scheme == "IOB2" and _begins_with_inside(encoder, names, tagging):
        tagging = tagging.in_scheme("IOB1")
    labels = names
    if tagging.scheme in ("IOB1", "IOE1"):  # Its rare tags between adjoining chunks would need the previous tag.
        labels = [label for label in names if tagging.role(label)[0] not in ("B", "E")]
        tagging = tagging.in_scheme("IO")
    features = Features({"tokens": templates.built_in("none"), "steps": []})
    tagger = Tagger(labels, tagging, features, ChainScores(inputs=encoder.size))
    tagger.prepare([[["a"]]], min_count=1, dense=np.zeros((1, encoder.size), np.float32))
    tagger.encoder = encoder
    tagger.layout = Layout(cutting=Cutting(keeps_addresses=True))
    tagger.weights = np.zeros(tagger.shape)
    tagger.weights[-encoder.size :] = np.array(names)[:, None] == np.array(labels)
    return Predictor(tagger)


def _classifier(name: str) -> Encoder:
    """Load a token classifier as an encoder whose vectors are its logits."""
    transformers = networks.quiet_transformers()
    with networks.loading(name):
        kind = transformers.AutoModelForTokenClassification
        network, account = kind.from_pretrained(name, output_loading_info=True, **networks.NO_HUB_CODE)
        if network.config.model_type.startswith("structeg"):
            raise InputError(f"{name} has a CRF of its own; open it with structeg.hf")
        if missing := sorted(account["missing_keys"]):
            raise InputError(f"{name} is no fine-tuned token classifier, since it lacks {missing[0]}")
        tokenizer = networks.load_tokenizer(name, add_prefix_space=True)
        subwords = Subwords.of(name, tokenizer)
        subwords.restore_spaces()
        assert tokenizer is not None
        network.config.structeg_reads_logits = True
        window = networks.longest_input(network, min(tokenizer.model_max_length, LONGEST_WINDOW))
        return Encoder(network, subwords, window, layers=[0], last_subword=False)


def _begins_with_inside(encoder: Encoder, names: list[str], tagging: Tagging) -> bool:
    """Tell whether the classifier begins the chunks of the probes with I and hardly ever with B, as in IOB1."""
    tags = [names[best] for best in encoder.vectors([probe.split() for probe in _PROBES]).argmax(1)]
    prefixes = [tagging.role(tags[begin])[0] for begin, _, _ in tagging.spans(tags)]
    return prefixes.count("I") >= max(_FEWEST_CHUNKS, 0.9 * len(prefixes))
