"""The storage formats of K and V."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from anyhead._spec import codecs


@dataclass(frozen=True)
class ElementFormat:
    """One number at a time, in a dtype that PyTorch has."""

    name: str
    dtype: torch.dtype
    block = 1

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize

    def encode(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=torch.contiguous_format, copy=True).view(torch.uint8)

    def decode(self, rows: Tensor) -> Tensor:
        return rows.view(self.dtype).float()


@dataclass(frozen=True)
class Fp8Format(ElementFormat):
    """One byte, times a scale that is kept apart."""

    mantissa_bits: int
    bias: int
    largest: float
    nan: int  # as a byte

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounds_to_largest(self) -> float:
        """Half a step past the largest value."""
        return self.largest + 2.0 ** (math.floor(math.log2(self.largest)) - self.mantissa_bits - 1)

    def encode(self, x: Tensor) -> Tensor:
        """An infinity must not pass for a number, so it becomes NaN."""
        return ElementFormat.encode(
            self, x.clamp(-self.largest, self.largest).masked_fill_(x.isinf(), torch.nan)
        )


@dataclass(frozen=True)
class BlockFormat:
    """Runs of `block` elements that share a scale."""

    name: str
    block: int
    block_bytes: int
    encode_blocks: Callable[[Tensor], Tensor]
    decode_blocks: Callable[[Tensor], Tensor]
    dtype = torch.int16  # every field of a block starts on an even byte

    def encode(self, x: Tensor) -> Tensor:
        blocks = x.float().unflatten(-1, (x.shape[-1] // self.block, self.block))
        return self.encode_blocks(blocks).flatten(-2)

    def decode(self, rows: Tensor) -> Tensor:
        count = rows.shape[-1] * rows.itemsize // self.block_bytes
        blocks = rows.view(torch.uint8).unflatten(-1, (count, self.block_bytes))
        return self.decode_blocks(blocks).flatten(-2)


Format = ElementFormat | BlockFormat


def least_granule(format: Format) -> int:
    """Rows that are decoded from shared memory must start on a multiple of so many bytes."""
    return 4 if format.block == 1 and format.block_bytes > 1 else 2


def _nibble_format(name: str, block_bytes: int, bits: int, ranged: bool) -> BlockFormat:
    encode = codecs.encode_ranged if ranged else codecs.encode_centred
    decode = codecs.decode_ranged if ranged else codecs.decode_centred
    return BlockFormat(name, 32, block_bytes, partial(encode, bits=bits), partial(decode, bits=bits))


_STORED: tuple[Format, ...] = (
    ElementFormat("f32", torch.float32),
    ElementFormat("f16", torch.float16),
    ElementFormat("bf16", torch.bfloat16),
    Fp8Format("f8_e4m3", torch.float8_e4m3fn, 3, 7, 448.0, 0x7F),
    Fp8Format("f8_e4m3fnuz", torch.float8_e4m3fnuz, 3, 8, 240.0, 0x80),
    Fp8Format("f8_e5m2", torch.float8_e5m2, 2, 15, 57344.0, 0x7F),
    BlockFormat("q8_0", 32, 34, codecs.encode_q8_0, codecs.decode_q8_0),
    _nibble_format("q4_0", 18, bits=4, ranged=False),
    _nibble_format("q4_1", 20, bits=4, ranged=True),
    _nibble_format("q5_0", 22, bits=5, ranged=False),
    _nibble_format("q5_1", 24, bits=5, ranged=True),
    BlockFormat("iq4_nl", 32, 18, codecs.encode_iq4_nl, codecs.decode_iq4_nl),
    BlockFormat("q1_0", 128, 18, codecs.encode_q1_0, codecs.decode_q1_0),
    BlockFormat("q2_0", 64, 18, codecs.encode_q2_0, codecs.decode_q2_0),
)
FORMATS = {format.name: format for format in _STORED}
FP8_FORMATS = {format.name: format for format in _STORED if isinstance(format, Fp8Format)}
FP8_DTYPES = tuple(format.dtype for format in FP8_FORMATS.values())
FORMAT_OF_DTYPE = {format.dtype: format for format in _STORED if isinstance(format, ElementFormat)}
FORMAT_OF_DTYPE[torch.float64] = ElementFormat("f64", torch.float64)  # plain tensors on the CPU only
