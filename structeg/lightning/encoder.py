"""A Hugging Face encoder as a backbone for `TaggingDataModule`'s batches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from structeg.errors import InputError
from structeg.io.state import Json
from structeg.models.encoder import Encoder
from structeg.models.encoder import network as networks
from structeg.models.encoder.subwords import Subwords, over_windows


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
        """For data that these subwords cut."""
        if subwords is None or subwords.tokenizer.get_vocab() != self.encoder.subwords.tokenizer.get_vocab():
            raise InputError("TaggingDataModule and WordEncoder must have the same encoder")
        if not self.is_scaled:
            was_training = self.training
            self.encoder.standardise(list(map(list, sample)))
            self.is_scaled.fill_(True)
            self.train(was_training)


def subwords_for(name: str) -> tuple[Subwords, int]:
    """With the size of the encoder's vectors."""
    transformers = networks.quiet_transformers()
    with networks.loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        subwords = Subwords.of(name, networks.load_tokenizer(name, add_prefix_space=True))
    subwords.restore_spaces()
    return subwords, networks.hidden_size(config)
