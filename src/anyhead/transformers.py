"""anyhead as an attention backend of the transformers library."""

from anyhead._adapters.transformers.cache import QuantizedCache
from anyhead._adapters.transformers.registration import apply, register

__all__ = ["QuantizedCache", "apply", "register"]
