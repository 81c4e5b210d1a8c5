"""The settings of `CRFForTokenClassification`, as `config.json` holds them."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from structeg.io.state import Json


class CRFConfig(PreTrainedConfig):
    """These are the model's settings. Only structeg knows the `model_type`, so no folder opens without its head.

    Args:
        encoder_config: that of the network under the CRF.
        has_classifier: whether that network is a token classifier, whose logits are the emissions.
        layers: the hidden states whose mean a linear layer takes; by default the last alone.
        objective: log, hinge or softmax_margin.
        constrained: whether to rule out the sequences that the labels' scheme forbids.
        scheme: as for `structeg.nn.CRF`.
        window: the most subwords that the encoder sees at once; by default all that it and its tokenizer allow.
        cutting: from `structeg export`, how the pipeline cuts a string into words, as the run did.
    """

    model_type = "structeg-crf"
    sub_configs: ClassVar = {"encoder_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        encoder_config: PreTrainedConfig | Json | None = None,
        has_classifier: bool = False,
        layers: list[int] | None = None,
        objective: str = "log",
        constrained: bool = True,
        scheme: str | None = None,
        window: int | None = None,
        cutting: Json | None = None,
        **kwargs: object,
    ) -> None:
        if isinstance(encoder_config, dict):
            encoder_config = AutoConfig.for_model(**encoder_config | {"attn_implementation": None})
        self.encoder_config: Any = encoder_config
        self.has_classifier = has_classifier
        self.layers = layers
        self.objective = objective
        self.constrained = constrained
        self.scheme = scheme
        self.window = window
        self.cutting = cutting
        super().__init__(**kwargs)

    @property
    def labels(self) -> list[str]:
        return [str(self.id2label[number]) for number in range(len(self.id2label))]
