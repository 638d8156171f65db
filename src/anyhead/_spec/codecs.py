"""ggml's block formats in PyTorch operations, on any device.

An encoder maps fp32 (..., elements) to uint8 (..., bytes), one block a row; a decoder maps back.
"""

import functools
import math

import torch
from torch import Tensor

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def encode_q8_0(x: Tensor) -> Tensor:
    step = _divide(x.abs().amax(-1, keepdim=True), 127)
    codes = _round_half_away(x * _inverse(step)).to(torch.int8)
    return torch.cat([_half_bytes(step), codes.view(torch.uint8)], -1)


def decode_q8_0(blocks: Tensor) -> Tensor:
    return _half_at(blocks, 0) * blocks[..., 2:].view(torch.int8)


def encode_centred(x: Tensor, bits: int) -> Tensor:
    """q4_0 and q5_0: the element of largest magnitude gets code 0."""
    zero = 1 << bits - 1
    step = _signed_extreme(x) / -zero
    codes = (x * _inverse(step) + (zero + 0.5)).clamp(0, 2 * zero - 1).to(torch.uint8)
    return torch.cat([_half_bytes(step), _pack_codes(codes, bits)], -1)


def decode_centred(blocks: Tensor, bits: int) -> Tensor:
    return _half_at(blocks, 0) * (_unpack_codes(blocks[..., 2:], bits).float() - (1 << bits - 1))


def encode_ranged(x: Tensor, bits: int) -> Tensor:
    """q4_1 and q5_1: even steps from the least element to the greatest."""
    top = (1 << bits) - 1
    least = x.amin(-1, keepdim=True)
    step = _divide(x.amax(-1, keepdim=True) - least, top)
    codes = ((x - least) * _inverse(step) + 0.5).clamp(0, top).to(torch.uint8)
    return torch.cat([_half_bytes(step), _half_bytes(least), _pack_codes(codes, bits)], -1)


def decode_ranged(blocks: Tensor, bits: int) -> Tensor:
    return _half_at(blocks, 0) * _unpack_codes(blocks[..., 4:], bits) + _half_at(blocks, 2)


def encode_iq4_nl(x: Tensor) -> Tensor:
    """The element of largest magnitude lands on the first level; llama.cpp searches for a better step."""
    step = _divide(_signed_extreme(x), IQ4_LEVELS[0]).half().float()
    levels = _iq4_levels(x.device)
    codes = torch.bucketize((x * _inverse(step)).contiguous(), (levels[1:] + levels[:-1]) / 2)
    return torch.cat([_half_bytes(step), _pack_codes(codes.to(torch.uint8), 4)], -1)


def decode_iq4_nl(blocks: Tensor) -> Tensor:
    return _half_at(blocks, 0) * _iq4_levels(blocks.device)[_unpack_codes(blocks[..., 2:], 4).int()]


def encode_q1_0(x: Tensor) -> Tensor:
    step = x.double().abs().mean(-1, keepdim=True)  # float64: the order of the sum must not show
    return torch.cat([_half_bytes(step.float()), _pack_fields((x >= 0).to(torch.uint8), 1)], -1)


def decode_q1_0(blocks: Tensor) -> Tensor:
    return _half_at(blocks, 0) * (2.0 * _unpack_fields(blocks[..., 2:], 1) - 1)


def encode_q2_0(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True)
    codes = (_round_half_away(x * _inverse(step)) + 1).to(torch.uint8)
    return torch.cat([_half_bytes(step), _pack_fields(codes, 2)], -1)


def decode_q2_0(blocks: Tensor) -> Tensor:
    return _half_at(blocks, 0) * (_unpack_fields(blocks[..., 2:], 2) - 1.0)


def _iq4_levels(device: torch.device) -> Tensor:
    """Filled element by element, because a copy from the host cannot go into a CUDA graph."""
    return torch.cat([torch.full((1,), float(level), device=device) for level in IQ4_LEVELS])


def _divide(x: Tensor, divisor: int) -> Tensor:
    """True division: given a scalar, CUDA multiplies by its reciprocal, which moves the last bit."""
    return x / torch.full_like(x, divisor)


def _inverse(step: Tensor) -> Tensor:
    return step.reciprocal().nan_to_num(math.nan, 0.0, 0.0)


def _signed_extreme(x: Tensor) -> Tensor:
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _round_half_away(x: Tensor) -> Tensor:
    return x.trunc() + (2 * x.frac()).trunc()


def _half_bytes(x: Tensor) -> Tensor:
    return x.half().flatten().view(torch.uint8).view(*x.shape[:-1], 2)


def _half_at(blocks: Tensor, byte: int) -> Tensor:
    return blocks[..., byte : byte + 2].view(torch.float16).float()


def _pack_fields(codes: Tensor, bits: int) -> Tensor:
    """Neighbouring codes share a byte, the first in its lowest bits."""
    per_byte = 8 // bits
    return functools.reduce(torch.bitwise_or, (codes[..., i::per_byte] << i * bits for i in range(per_byte)))


def _unpack_fields(packed: Tensor, bits: int) -> Tensor:
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """The fifth bits, if any, and then the nibbles: code e shares a byte with code e + 16."""
    nibbles = codes[..., :16] & 15 | codes[..., 16:] << 4
    return nibbles if bits == 4 else torch.cat([_pack_fields(codes >> 4, 1), nibbles], -1)


def _unpack_codes(packed: Tensor, bits: int) -> Tensor:
    nibbles = torch.cat([packed[..., -16:] & 15, packed[..., -16:] >> 4], -1)
    return nibbles if bits == 4 else nibbles | _unpack_fields(packed[..., :4], 1) << 4
