"""A Hugging Face encoder that gives each word a vector."""

from structeg.models.encoder.words import Encoder

__all__ = ["Encoder"]
