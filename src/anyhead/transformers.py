"""anyhead as an attention backend of the transformers library."""

from anyhead._transformers.cache import QuantizedCache
from anyhead._transformers.registration import apply, register

__all__ = ["QuantizedCache", "apply", "register"]
