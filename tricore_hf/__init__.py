"""TriCore for Hugging Face Transformers. Importing this package registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from tricore_hf.block_tricore import TriCoreBlock
from tricore_hf.cache_tricore import TriCoreCache
from tricore_hf.configuration_tricore import TriCoreConfig
from tricore_hf.modeling_tricore import TriCoreForCausalLM, TriCoreForSequenceClassification, TriCoreModel
from tricore_hf.onnx import export_onnx
from tricore_hf.reference import from_reference
from tricore_hf.roles import discover_roles
from tricore_hf.streaming import TriCoreStream

__version__ = "0.1.0"
__all__ = [
    "TriCoreBlock",
    "TriCoreCache",
    "TriCoreConfig",
    "TriCoreForCausalLM",
    "TriCoreForSequenceClassification",
    "TriCoreModel",
    "TriCoreStream",
    "discover_roles",
    "export_onnx",
    "from_reference",
]

AutoConfig.register(TriCoreConfig.model_type, TriCoreConfig, exist_ok=True)
AutoModel.register(TriCoreConfig, TriCoreModel, exist_ok=True)
AutoModelForCausalLM.register(TriCoreConfig, TriCoreForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(TriCoreConfig, TriCoreForSequenceClassification, exist_ok=True)
