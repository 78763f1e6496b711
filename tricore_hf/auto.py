"""Importing this module registers TriCore with the Auto classes of Transformers."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from tricore_hf.configuration_tricore import TriCoreConfig
from tricore_hf.modeling_tricore import (
    TriCoreForCausalLM,
    TriCoreForSequenceClassification,
    TriCoreForTokenClassification,
    TriCoreModel,
)

AutoConfig.register(TriCoreConfig.model_type, TriCoreConfig, exist_ok=True)
AutoModel.register(TriCoreConfig, TriCoreModel, exist_ok=True)
AutoModelForCausalLM.register(TriCoreConfig, TriCoreForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(TriCoreConfig, TriCoreForSequenceClassification, exist_ok=True)
AutoModelForTokenClassification.register(TriCoreConfig, TriCoreForTokenClassification, exist_ok=True)
