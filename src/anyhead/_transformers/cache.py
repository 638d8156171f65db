"""A cache in ggml's block formats."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from anyhead._interface import checks
from anyhead._interface.quantized import Quantized, format_named, quantize
from anyhead._transformers.names import runs_on_anyhead


class QuantizedCache(DynamicCache):
    """A `DynamicCache` that stores K and V in a format such as "q8_0" or "q4_0", to be read in place.

    Its layers' `keys` and `values` are the bytes, (batch, heads, seq, bytes per row).
    """

    def __init__(self, config: PreTrainedConfig, format: str = "q8_0") -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config={config!r} is a {type(config).__name__}; pass model.config")
        self.format, self._block = format, format_named(format).block
        self._decoder = config.get_text_config(decoder=True)
        super().__init__(config=config)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Quantized, Quantized]:
        key, value = key_states, value_states
        if not runs_on_anyhead(self._decoder):
            raise ValueError(
                f"config has attn_implementation={self._decoder._attn_implementation!r}, which cannot read a "
                "QuantizedCache; call anyhead.transformers.apply(model), and pass model.config"
            )
        if key.shape[-1] % self._block or value.shape[-1] % self._block:
            raise ValueError(
                f"format={self.format!r} has blocks of {self._block}, but the model's head sizes are "
                f"{key.shape[-1]} and {value.shape[-1]}; use 'f8_e4m3', or a DynamicCache"
            )
        checks.no_gradient(key_states=key, value_states=value)
        keys, values = super().update(
            quantize(key, self.format).data, quantize(value, self.format).data, *args, **kwargs
        )
        return Quantized(keys, self.format), Quantized(values, self.format)
