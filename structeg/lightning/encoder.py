"""A Hugging Face encoder as a backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.models.custom.network import AddsVectors
from structeg.models.encoder import Encoder
from structeg.models.encoder import network as networks
from structeg.models.encoder.network import Subwords

_BESIDE_ATTRIBUTES = 0.3  # on the vectors' scale. Larger vectors fit the training data before the attributes can.


class WordEncoder(AddsVectors):
    """Adds `vectors` [B,T,size] to a batch of a data module that has the same `encoder`.

    The vectors are a mean of the last layers, centred and scaled on the training data when `fit` begins. They are
    smaller if the module also has a `SparseLinear`. A sentence past the encoder's window is encoded in windows that
    overlap.

    Args:
        encoder: its name on the Hugging Face Hub, or its folder.
        layers: as `--model.encoder_layers`.
    """

    is_scaled: Tensor

    def __init__(self, encoder: str, layers: list[int] | None = None) -> None:
        super().__init__(Encoder.load(encoder).adapt(layers).train())
        self.register_buffer("is_scaled", torch.tensor(False))

    def prepare(self, subwords: Subwords | None, sample: Sequence[Sequence[str]], beside_attributes: bool) -> None:
        """Check that the data has this encoder's tokenizer, and scale the vectors by a sample, once."""
        if subwords is None or subwords.tokenizer.get_vocab() != self.encoder.subwords.tokenizer.get_vocab():
            raise InputError("the data module and WordEncoder must have the same encoder")
        if not self.is_scaled:
            was_training = self.training
            self.encoder.standardise(list(map(list, sample)))
            if beside_attributes:
                self.encoder.scale.mul_(_BESIDE_ATTRIBUTES)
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
