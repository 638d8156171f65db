"""A cache in ggml's block formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from anyhead._adapters.transformers.basis import Basis, fitted, rotation_for
from anyhead._adapters.transformers.encoded import Encoded, LabelledBytes
from anyhead._adapters.transformers.names import runs_on_anyhead
from anyhead._api import checks
from anyhead._api.quantized import Quantized, encoded, finite_magnitudes, format_named, scale_to_fit
from anyhead._spec.formats import FP8_FORMATS

_SIDES = ("keys", "values")
_TOKENS_TO_FIT = 32  # fewer say too little about those to come


class _Coding(NamedTuple):
    """How one layer's keys, or its values, are stored."""

    dtype: torch.dtype
    is_centred: bool = False
    basis: Basis | None = None
    exact: Tensor | None = None  # every token, while there are too few to settle the basis


class QuantizedCache(DynamicCache):
    """A `DynamicCache` that stores K and V in a format such as "q8_0" or "q4_0", to be read in place.

    Its layers' `keys` and `values` are the bytes, (batch, heads, seq, bytes per row). In formats of 8 bits
    or fewer they are centred, scaled and rotated first, which the backend undoes.
    """

    def __init__(self, config: PreTrainedConfig, format: str = "q8_0") -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config={config!r} is a {type(config).__name__}; pass model.config")
        layout = format_named(format)
        self.format, self._block = format, layout.block
        self._is_coarse = layout.block_bytes < 2 * layout.block
        self._decoder = decoder = config.get_text_config(decoder=True)
        # A softcap needs the keys' mean back, so centred keys must be decoded. Only a bias is worth that.
        is_capped = bool(getattr(decoder, "attn_logit_softcapping", None))
        self._centres_keys = not is_capped or bool(getattr(decoder, "attention_bias", False))
        self._may_be_read_directly = _reads_layers(config) or _reads_layers(decoder)
        self._codings: dict[tuple[int, str], _Coding] = {}
        self._rotations: dict[tuple[tuple[int, ...], torch.device], Tensor] = {}
        super().__init__(config=config)

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        *args: Any,
        latent_rank: int | None = None,
        **kwargs: Any,
    ) -> tuple[Encoded, Encoded]:
        """With `latent_rank`, that many leading channels of each key also serve as its value."""
        if not runs_on_anyhead(self._decoder):
            raise ValueError(
                f"config has attn_implementation={self._decoder._attn_implementation!r}, which cannot read a "
                "QuantizedCache; call anyhead.transformers.apply(model), and pass model.config"
            )
        checks.no_gradient(key_states=key_states, value_states=value_states)
        keys, values = super().update(
            self._encode(layer_idx, "keys", key_states, latent_rank),
            self._encode(layer_idx, "values", value_states, None),
            layer_idx,
            *args,
            **kwargs,
        )
        self._label(layer_idx)
        return self._meaning(layer_idx, "keys", keys), self._meaning(layer_idx, "values", values)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)
        self._follow(lambda x: x)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._follow(lambda x: x[beam_idx.to(x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._follow(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._follow(lambda x: x[indices, ...])

    def _encode(self, index: int, side: str, new: Tensor, latent_rank: int | None) -> Tensor:
        """The new tokens' bytes. If they change the basis, the layer's bytes are brought into the new one."""
        length, coding = self.get_seq_length(index), self._codings.get((index, side))
        if not (self._is_coarse and new.shape[3] and (length or new.numel())):
            self._codings[index, side] = _Coding(new.dtype)
            return encoded(new, self.format)
        past = new[:, :, :0] if not length or coding is None else coding.exact
        if past is not None:
            tokens = torch.cat([past[:, :, :length], new], 2)
            coding = self._fitted(side, tokens, latent_rank)
        else:
            tokens = new
        assert coding is not None and coding.basis is not None
        basis, rows = coding.basis, coding.basis.stored(tokens)
        held = getattr(self.layers[index], side) if length else None
        if (fp8 := FP8_FORMATS.get(self.format)) and rows.numel():
            # The host does not know whether the scale grows, so the old bytes are always divided.
            growth = scale_to_fit(
                finite_magnitudes(rows).amax((2, 3), keepdim=True).clamp(min=fp8.largest), fp8.largest
            )
            basis, rows = basis._replace(scale=basis.scale * growth), rows / growth
            if held is not None:
                held = encoded(held.view(fp8.dtype).bfloat16() / growth.bfloat16(), self.format)
        data = encoded(rows, self.format)
        if held is not None and past is not None:  # a sliding layer holds only the last of them
            held, data = data[:, :, length - held.shape[2] : length], data[:, :, length:]
        if held is not None:
            setattr(self.layers[index], side, held)
        self._codings[index, side] = coding._replace(basis=basis)
        return data

    def _fitted(self, side: str, tokens: Tensor, latent_rank: int | None) -> _Coding:
        dim, device = tokens.shape[3], tokens.device
        parts = (dim,) if latent_rank in (None, dim) else (latent_rank, dim - latent_rank)
        if (parts, device) not in self._rotations:
            self._rotations[parts, device] = rotation_for(parts, self._block, device)
        is_centred = side == "values" or self._centres_keys
        basis = fitted(tokens, self._rotations[parts, device], is_centred, self.format in FP8_FORMATS)
        return _Coding(tokens.dtype, is_centred, basis, tokens if tokens.shape[2] < _TOKENS_TO_FIT else None)

    def _meaning(self, index: int, side: str, data: Tensor) -> Encoded:
        coding = self._codings[index, side]
        return Encoded(Quantized(data, self.format), coding.basis, coding.dtype, coding.is_centred)

    def _label(self, index: int) -> None:
        layer = self.layers[index]
        for side in _SIDES if self._may_be_read_directly and self.get_seq_length(index) else ():
            data = getattr(layer, side).detach()  # without its old label
            setattr(layer, side, LabelledBytes.of(self._meaning(index, side, data)))

    def _follow(self, along_batch: Callable[[Tensor], Tensor]) -> None:
        """Does to each sequence's coding what was done to its bytes."""
        for (index, side), coding in self._codings.items():
            if coding.basis is not None and self.get_seq_length(index):
                mean, scale, rotation = coding.basis
                self._codings[index, side] = coding._replace(
                    basis=Basis(along_batch(mean), along_batch(scale), rotation),
                    exact=None if coding.exact is None else along_batch(coding.exact),
                )
        for index in {index for index, _ in self._codings}:
            self._label(index)


def _reads_layers(config: PreTrainedConfig) -> bool:
    """Cross-attention and a diffusion canvas take keys straight from a cache's layers."""
    fields = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers", "canvas_length")
    return any(getattr(config, field, None) for field in fields)
