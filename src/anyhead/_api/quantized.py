"""K or V in one of ggml's storage formats."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.pieces import pieces
from anyhead._api.torch_ops.library import is_traced, torch_op
from anyhead._api.torch_ops.symbolic import Container, fx_leaf, is_symbolic
from anyhead._spec.formats import FORMATS, FP8_FORMATS, Format

Scale = float | Tensor | None
ChosenScale = Scale | Literal["token"]


class Quantized(Container):
    """Rows of ggml blocks, byte for byte, which the kernels read in place.

    `data` is uint8, (..., bytes per row). `shape` and slicing count elements. `scale` multiplies the
    values of an fp8 format: a number, or a tensor with one element, one for each KV head (axis -2), or one
    for each token: (..., tokens, kv_heads or 1).
    """

    __module__ = "anyhead"  # the name under which it is pickled

    def __init__(self, data: Tensor, format: str, scale: Scale = None) -> None:
        layout = format_named(format)
        if is_symbolic(data, scale):
            vars(self).update(data=data, format=format, scale=scale)
            return
        checks.tensor("data", data, dtypes=(torch.uint8,), fix="view the bytes with .view(torch.uint8)")
        if data.ndim == 0 or data.shape[-1] % layout.block_bytes:
            raise ValueError(
                f"data has shape {tuple(data.shape)}, but a {format} row is whole blocks of "
                f"{layout.block_bytes} bytes; make the last axis a multiple of that"
            )
        if not torch.compiler.is_compiling():  # the compiler chooses strides later; its op checks them
            _check_strides(data, layout)
        self.data, self.format = data, format
        self.scale = _checked_scale(scale, format, data)

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        format: str,
        *,
        device: torch.device | str | None = None,
        scale: ChosenScale = None,
    ) -> "Quantized":
        """Uninitialised storage for `shape` elements; with `scale="token"`, for each row's scale too."""
        if not isinstance(shape, tuple | list):
            raise TypeError(f"shape={shape!r} is a {type(shape).__name__}; pass a tuple of sizes")
        shape = [checks.integer("shape", size, 0) for size in shape]
        row_bytes = _row_bytes("shape", shape, format)
        device = None if device is None else checks.device(device)
        if isinstance(scale, str):
            _check_by_token(scale, format, shape)
            scale = torch.empty(shape[:-1], dtype=torch.float32, device=device)
        return cls(torch.empty(*shape[:-1], row_bytes, dtype=torch.uint8, device=device), format, scale)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.data.shape[:-1], elements_in(self.data.shape[-1], self.format)])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> "Quantized":
        device = checks.device(device)
        return Quantized(
            self.data.to(device), self.format, None if self.scale is None else self.scale.to(device)
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype={dtype!r} is no floating-point dtype; pass one, such as torch.float16")
        if not self.data.numel():
            return torch.empty(self.shape, dtype=dtype, device=self.device)
        layout, words = FORMATS[self.format], stored_words(self)
        scales = None if self.scale is None else _along_rows(self.scale).expand(self.shape)

        def decoded(piece: tuple[slice, ...]) -> Tensor:
            values = layout.decode(words[_counted_in(layout.dtype.itemsize, piece, layout)])
            return values if scales is None else values * scales[piece]

        if is_traced(self.data) or len(parts := pieces(self.shape, self.device, layout.block)) == 1:
            return decoded(()).to(dtype)
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        for piece in parts:
            result[piece] = decoded(piece)
        return result

    def __getitem__(self, index: Any) -> "Quantized":
        *leading, columns = _one_entry_an_axis(index, self.data.ndim)
        layout, dim = FORMATS[self.format], self.shape[-1]
        kept = range(dim)[columns] if isinstance(columns, slice) else range(0, 0, -1)
        start, stop, step = kept.start, kept.stop, kept.step
        if step != 1 or start % layout.block or stop % layout.block:
            raise ValueError(
                f"index {columns} of the last axis cuts into the blocks of {self.format}; "
                f"use a slice whose ends are multiples of {layout.block}"
            )
        row = slice(start // layout.block * layout.block_bytes, stop // layout.block * layout.block_bytes)
        scale = self.scale
        if scale is not None and scale.ndim > 1:
            scale = scale.expand(self.data.shape[:-1])[(*leading,)]
        elif scale is not None and scale.numel() > 1:
            if not isinstance(leading[-1], slice | int):
                raise ValueError(f"index {leading[-1]} cannot follow the scale of each head; use a slice")
            scale = scale[leading[-1]]
        return Quantized(self.data[(*leading, row)], self.format, scale)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={tuple(self.shape)}, device={self.device})"


@fx_leaf
def quantize(x: Tensor, format: str, scale: ChosenScale = None) -> Quantized:
    """Encodes the last axis of `x`, on its device.

    An fp8 format stores x / scale. With no `scale` it chooses a power of two, which is 1 where the values
    fit. With `scale="token"` it chooses one for each token and head.
    """
    checks.tensor("x", x, dtypes=checks.FLOATS)
    checks.no_gradient(x=x)
    _row_bytes("x", x.shape, format)
    if isinstance(scale, str):
        _check_by_token(scale, format, x.shape)
        scale = token_scales(x, format)
    elif isinstance(scale, Tensor) and scale.dtype in checks.FLOATS:
        scale = scale.float()
    scale = _checked_scale(scale, format, x)
    if scale is None and format in FP8_FORMATS:
        scale = (_f8_scale_op if is_traced(x) else _f8_scale)(x, format)
    return Quantized(encoded(x, format, scale), format, scale)


def encoded(x: Tensor, format: str, scale: Tensor | None = None) -> Tensor:
    """The bytes of x / scale. It checks nothing, and chooses no scale."""
    return (_encode_op if is_traced(x) else _encode)(x, format, scale)


def finite_magnitudes(x: Tensor) -> Tensor:
    return x.float().abs().nan_to_num_(0.0, 0.0)


def scale_to_fit(peak: Tensor, limit: float) -> Tensor:
    """The least power of two that divides a positive `peak` to `limit` or less. Each step is exact."""
    fraction, exponent = math.frexp(limit)
    mantissa = torch.frexp(peak).mantissa
    power = peak * 2.0**-exponent / mantissa
    return power.where(mantissa <= fraction, 2 * power)


def token_scales(x: Tensor, format: str) -> Tensor:
    """For each row, the scale that takes its largest finite magnitude to the format's."""
    peaks = x.new_zeros(x.shape[:-1], dtype=torch.float32)
    for piece in [(...,)] if is_traced(x) else pieces(x.shape, x.device) if x.numel() else ():
        rows = piece[:-1] or (...,)
        peaks[rows] = peaks[rows].maximum(finite_magnitudes(x[piece]).amax(-1))
    return peaks * (1 / FP8_FORMATS[format].largest)


def _f8_scale(x: Tensor, format: str = "f8_e4m3") -> Tensor:
    layout, peak = FP8_FORMATS[format], _room_for_scale(x).zero_()
    for piece in pieces(x.shape, x.device) if x.numel() else ():
        peak = peak.maximum(finite_magnitudes(x[piece]).amax())
    # Below the normal numbers, most values would round to 0.
    too_small = (peak > 1e-30) & (peak < layout.smallest_normal)
    return scale_to_fit(peak, layout.largest).where(too_small | (peak > layout.largest), 1)


def _room_for_scale(x: Tensor, format: str = "") -> Tensor:
    return x.new_empty(1, dtype=torch.float32)


def _encode(x: Tensor, format: str, scale: Tensor | None) -> Tensor:
    if not x.numel():
        return _room_for(x, format, scale)
    layout = FORMATS[format]
    # A head of zeros may have a scale of 0.
    scales = None if scale is None else _along_rows(scale.where(scale != 0, 1)).expand(x.shape)

    def bytes_of(piece: tuple[slice, ...]) -> Tensor:
        return layout.encode(x[piece] if scales is None else x[piece].float() / scales[piece])

    if len(parts := pieces(x.shape, x.device, layout.block)) == 1:
        return bytes_of(()).contiguous()
    result = _room_for(x, format, scale)
    for piece in parts:
        result[_counted_in(1, piece, layout)] = bytes_of(piece)
    return result


def _counted_in(word: int, piece: tuple[slice, ...], layout: Format) -> tuple[slice, ...]:
    """The same piece, with its columns in words of this many bytes."""
    if not piece:
        return piece
    start, stop = (
        end // layout.block * layout.block_bytes // word for end in (piece[-1].start, piece[-1].stop)
    )
    return (*piece[:-1], slice(start, stop))


def _room_for(x: Tensor, format: str, scale: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], _row_bytes("x", x.shape, format)), dtype=torch.uint8)


# Opaque, since a compiler that fused the arithmetic would round to other bytes.
_encode_op = torch_op("quantize(Tensor x, str format, Tensor? scale) -> Tensor", _encode, _room_for)
_f8_scale_op = torch_op("f8_scale(Tensor x, str format='f8_e4m3') -> Tensor", _f8_scale, _room_for_scale)


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format={name!r} is unknown; use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def stored_words(x: Quantized) -> Tensor:
    """The bytes, viewed in the dtype that the format is read in."""
    data, dtype = x.data, FORMATS[x.format].dtype
    if not data.numel():
        return data.new_empty(*data.shape[:-1], data.shape[-1] // dtype.itemsize, dtype=dtype)
    strides = [
        stride if size > 1 else 0 for size, stride in zip(data.shape[:-1], data.stride(), strict=False)
    ]
    return data.as_strided(data.shape, (*strides, 1)).view(dtype)


def elements_in(row_bytes: int, format: str) -> int:
    return row_bytes // FORMATS[format].block_bytes * FORMATS[format].block


def _check_strides(data: Tensor, layout: Format) -> None:
    word = layout.dtype.itemsize
    starts = [stride for size, stride in zip(data.shape[:-1], data.stride(), strict=False) if size > 1]
    if data.numel() and (data.stride(-1) != 1 or any(n % word for n in (*starts, data.storage_offset()))):
        raise ValueError(
            f"data has strides {data.stride()} and storage offset {data.storage_offset()}, but each "
            f"{layout.name} row must be contiguous and start on a multiple of {word} bytes; "
            "copy it with .clone(memory_format=torch.contiguous_format)"
        )


def _row_bytes(name: str, shape: Sequence[int], format: str) -> int:
    layout = format_named(format)
    if len(shape) == 0 or shape[-1] % layout.block:
        raise ValueError(
            f"{name} is {tuple(shape)}, but a {format} row is whole blocks of {layout.block} elements; "
            "pad the last axis to a multiple of that, or use another format"
        )
    return shape[-1] // layout.block * layout.block_bytes


def _check_takes_scale(scale: object, format: str) -> None:
    if format not in FP8_FORMATS:
        raise ValueError(f"scale={scale} is only for {', '.join(FP8_FORMATS)}, not {format!r}; leave it out")


def _check_by_token(scale: str, format: str, shape: Sequence[int]) -> None:
    if scale != "token":
        raise TypeError(f"scale={scale!r} is unknown; pass a number, a tensor or 'token'")
    _check_takes_scale(scale, format)
    if len(shape) < 3:
        raise ValueError(f"scale='token' finds no tokens in {tuple(shape)}; use (..., tokens, kv_heads, dim)")


def _checked_scale(scale: Scale, format: str, data: Tensor) -> Tensor | None:
    """It has one axis, unless it has an entry for each token."""
    if scale is None:
        return None
    _check_takes_scale(scale, format)
    if not isinstance(scale, Tensor):
        if (scale := checks.finite_number("scale", scale)) == 0:
            largest = FP8_FORMATS[format].largest
            raise ValueError(f"scale=0 would make every value 0; pass the largest magnitude / {largest:g}")
        return torch.full((1,), scale, dtype=torch.float32, device=data.device)
    checks.tensor("scale", scale, dtypes=checks.FLOATS, device=data.device)
    checks.no_gradient(scale=scale)
    heads = data.shape[-2] if data.ndim > 1 else 1
    rows = scale[..., 0] if scale.ndim == data.ndim and scale.shape[-1] == 1 else scale
    if (
        rows.ndim > 1
        and rows.shape[:-1] == data.shape[:-2]
        and (rows.shape[-1] == heads or rows.shape[-1] == 1)
    ):
        checks.tensor("scale", rows, dtypes=(torch.float32,))  # `write_cache` must not fill a copy
        return rows
    if scale.numel() != 1 and scale.shape != (heads,):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; give one number, one for each head: ({heads},), "
            f"or one for each token: {tuple(data.shape[:-1])}"
        )
    return scale.float().flatten()


def _along_rows(scale: Tensor) -> Tensor:
    return scale if scale.shape == (1,) else scale[..., None]


def _one_entry_an_axis(index: Any, ndim: int) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    if not any(entry is ... for entry in entries):
        entries.append(...)
    at = next(i for i, entry in enumerate(entries) if entry is ...)
    given = [entry for entry in entries if entry is not None and entry is not ...]
    used = sum(entry.ndim if getattr(entry, "dtype", None) == torch.bool else 1 for entry in given)
    return [*entries[:at], *[slice(None)] * (ndim - used), *entries[at + 1 :]]
