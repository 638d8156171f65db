"""Fits a config of `fwd_portable` into a GPU's shared memory."""

from dataclasses import replace
from functools import lru_cache

import torch

from anyhead._spec.chunks import TENSOR_CORE_STEP, padded
from anyhead._spec.plan import Multiply, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia


def fitted(config: PortableConfig, problem: Problem, target: Gpu, multiply: Multiply) -> PortableConfig:
    """The first of ever smaller configs that fits."""
    return _fitted(config, problem.at_any_length(), target, multiply)


@lru_cache(maxsize=1024)  # for all lengths at once
def _fitted(config: PortableConfig, problem: Problem, target: Gpu, multiply: Multiply) -> PortableConfig:
    if config.k_slice or config.v_slice:
        config = sliced(config, problem, config.k_slice, config.v_slice)
    if multiply.is_relabelled:
        config = replace(config, stages=1)
    if multiply is not Multiply.SWIZZLED_FMA:
        config = replace(config, head_step=TENSOR_CORE_STEP)
    if multiply is Multiply.MFMA_16 and problem.v_in_k and problem.v_dim > 256:
        config = replace(config, warps=min(config.warps, 4))  # more would have half the registers, and spill
    two_stages = replace(config, stages=min(config.stages, 2))
    short_steps = replace(two_stages, block_k=min(config.block_k, 32))
    candidates = [config, two_stages, short_steps]
    if problem.v_in_k:  # fewer rows are better than slices, which would read V apart from K
        candidates += [
            replace(short_steps, block_q=rows, warps=4) for rows in (32, 16) if rows < config.block_q
        ]
    in_slices = sliced(replace(short_steps, block_q=min(config.block_q, 64), warps=4), problem, 64, 128)
    for candidate in (*candidates, in_slices):
        fits = shared_bytes(candidate, problem, multiply) <= target.shared_bytes
        if fits and _fits_tensor_memory(candidate, problem, target):
            return candidate
    return replace(in_slices, block_q=min(config.block_q, 16), stages=1)


def _fits_tensor_memory(config: PortableConfig, problem: Problem, target: Gpu) -> bool:
    """From 64 rows on, sm_100 accumulates in a memory of 512 columns, and copies K to use it as V."""
    if not (isinstance(target, Nvidia) and 100 <= target.capability < 120 and config.block_q >= 64):
        return True
    return bool(config.v_slice) or (problem.v_dim <= 256 and (not problem.v_in_k or problem.head_dim <= 128))


def sliced(config: PortableConfig, problem: Problem, k_slice: int, v_slice: int) -> PortableConfig:
    """A slice is whole blocks of its format, and narrower than the head; otherwise there is none."""

    def width(wanted: int, block: int, dim: int) -> int:
        return max(wanted, block) if wanted and max(wanted, block) < dim else 0

    return replace(
        config,
        k_slice=width(k_slice, problem.k_format.block, problem.head_dim),
        v_slice=width(v_slice, problem.v_format.block, problem.v_dim),
    )


def shared_bytes(config: PortableConfig, problem: Problem, multiply: Multiply) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    dtype = torch.float32 if multiply.in_fp32 else problem.dtype
    size = dtype.itemsize
    k_width, v_width = config.k_slice or padded(problem.head_dim), config.v_slice or padded(problem.v_dim)
    if problem.v_in_k and not (config.k_slice or config.v_slice):
        v_width = 0
    # Warpgroup products, which need 64 rows, read shared memory while the next load is under way.
    buffers = config.stages if config.block_q >= 64 or size == 4 else max(config.stages - 1, 1)

    def block_bytes(width: int, stored: torch.dtype) -> int:
        if stored == dtype:
            return config.block_k * width * buffers * size
        staged = stored != torch.int16 and config.stages > 1  # blocks go straight to registers
        return config.block_k * width * (staged * buffers * stored.itemsize + size)

    q = config.block_q * k_width * size * (config.stages if config.k_slice else 1)
    scores = config.block_q * config.block_k * (size + config.stages * problem.entry_bytes)
    k, v = block_bytes(k_width, problem.k_format.dtype), block_bytes(v_width, problem.v_format.dtype)
    exchange = 4096 if multiply is Multiply.TURING else 1024  # between layouts
    if multiply is Multiply.MFMA_16 and not v_width:
        # Q passes through before K comes, and stays in registers.
        return max(q, scores + k) + exchange
    return (q + scores) * (2 if multiply is Multiply.SPLIT_FP32 else 1) + k + v + exchange
