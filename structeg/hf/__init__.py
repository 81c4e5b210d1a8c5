"""A CRF head for transformers. Importing this lets its Auto classes and `pipeline` open a saved one."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("structeg.hf needs the transformers extra: pip install 'structeg[transformers]'")

from transformers import AutoConfig, AutoModelForTokenClassification

from structeg.hf.config import CRFConfig
from structeg.hf.model import CRFForTokenClassification
from structeg.hf.pipeline import register_pipeline

__all__ = ["CRFForTokenClassification"]

AutoConfig.register(CRFConfig.model_type, CRFConfig, exist_ok=True)
AutoModelForTokenClassification.register(CRFConfig, CRFForTokenClassification, exist_ok=True)
register_pipeline()
if find_spec("peft") is not None:
    from structeg.hf.adapters import register_with_peft

    register_with_peft()
