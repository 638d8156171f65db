"""Turns a call's `score_mod` and `BlockMask` into plain data."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dtensor import is_dtensor
from anyhead._api.mods.intercepting import Interceptor
from anyhead._api.mods.recording import Recorder, Refusal, Value
from anyhead._spec.mods.graph import INDICES
from anyhead._spec.mods.traced import BlockLists, Mods
from anyhead._spec.options import Options

_NOT_THE_USERS = (Path(__file__).parent, Path(torch.__file__).parent)


def is_block_mask(mask: Any) -> bool:
    """By its fields, since its module is slow to import."""
    return mask is not None and not isinstance(mask, Tensor) and hasattr(mask, "kv_num_blocks")


def with_mods_traced(q: Tensor, k: KeysOrValues, options: Options) -> Options:
    if options.score_mod is None and not is_block_mask(options.mask):
        return options
    try:
        return _traced(q, k, options)
    except NotImplementedError as refusal:
        if not torch.compiler.is_dynamo_compiling():
            raise
        reason = refusal.args[0]
    # torch.compile hides a few operations from a mode, such as Python's `abs` in torch 2.13.
    torch._dynamo.graph_break(msg=reason)
    return torch.compiler.disable(_traced)(q, k, options)


def _traced(q: Tensor, k: KeysOrValues, options: Options) -> Options:
    mask: Any = options.mask
    has_blocks = is_block_mask(mask)
    checks.tensor("q", q, dtypes=checks.FLOATS)
    if is_dtensor(q):
        raise NotImplementedError(
            "q is a DTensor, whose shards would hand score_mod or mask_mod other indices; pass .to_local()"
        )
    recorder, score_mod, mask_mod = Recorder(q.device), None, None
    if options.score_mod is not None:
        score = recorder.add("score", sum_dtype(q))
        result = _result_of("score_mod", options.score_mod, Interceptor(recorder, (q, k)), score.dtype, score)
        text = recorder.text_up_to(result)
        score_mod = None if result.at == score.at else text
    if has_blocks:
        mask_mod = recorder.text_up_to(
            _result_of("mask_mod", mask.mask_mod, Interceptor(recorder, ()), torch.bool)
        )
    elif score_mod is None:
        return options._replace(score_mod=None)
    values = tuple(recorder.captured), tuple(recorder.ints), tuple(recorder.floats)
    mods = Mods(score_mod, mask_mod, *values, _lists_of(mask) if has_blocks else None)
    return options._replace(score_mod=None, mask=None if has_blocks else mask, mods=mods)


def _result_of(name: str, function: Any, interceptor: Interceptor, dtype: torch.dtype, *score: Value) -> Any:
    if not callable(function):
        parameters = ", ".join(("score",) * len(score) + INDICES)
        raise TypeError(f"{name} is a {type(function).__name__}; pass a function of ({parameters})")
    recorder = interceptor.recorder
    given = [*score, *[recorder.add(x, torch.int64) for x in INDICES]]
    stand_ins = [interceptor.stand_in_for(value) for value in given]
    try:
        with interceptor:
            result = function(*stand_ins)
        if not isinstance(result, (Tensor, bool, int, float)):
            raise Refusal(f"returns a {type(result).__name__}; return one value")
        return recorder.value_of(interceptor.meaning_of(result), dtype)
    except Refusal as refusal:
        if torch.compiler.is_dynamo_compiling():
            raise NotImplementedError(f"{name} {refusal.args[0]}") from None
        action, _, fix = str(refusal).partition("; ")
        raise NotImplementedError(f"{name} {action}{_line_of(refusal)}; {fix}") from None


def _line_of(error: Exception) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_USERS):
            return f", in line {frame.lineno} of {frame.filename}" + (
                f": `{frame.line}`" if frame.line else ""
            )
    return ""


def _lists_of(mask: Any) -> BlockLists:
    def with_axes(x: Any, count: int) -> Any:
        return None if x is None else (x if x.ndim >= count else x[(None,) * (count - x.ndim)]).int()

    return BlockLists(
        with_axes(mask.kv_num_blocks, 3),
        with_axes(mask.kv_indices, 4),
        with_axes(mask.full_kv_num_blocks, 3),
        with_axes(mask.full_kv_indices, 4),
        *mask.BLOCK_SIZE,
        *mask.seq_lengths,
    )
