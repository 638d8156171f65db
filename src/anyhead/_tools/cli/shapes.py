"""The flags that describe a shape, which bench, explain and tune share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from functools import wraps
from inspect import signature
from typing import Annotated, Any

import torch
from typer import Argument, Option

from anyhead._api.dispatch.modes import use_kernel
from anyhead._api.quantized import format_named
from anyhead._api.renaming import with_names
from anyhead._spec.call import MAX_HEAD_DIM, MAX_LENGTH, MAX_ROWS
from anyhead._tools.bench.rows import Row, scoreboard
from anyhead._tools.cli.terminal import fail

_MOST_KEYS = 2**40  # more than any memory holds


class Precision(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[self]


Family = Annotated[str | None, Option(help="Force a kernel family: hopper, mma, turing, tile or cpu.")]


def forcing(family: Family) -> AbstractContextManager[None]:
    return use_kernel(family) if family else nullcontext()


def _shape_flags(
    names: Annotated[list[str] | None, Argument(help="Rows or groups; by default the scoreboard.")] = None,
    head_dim: Annotated[list[int] | None, Option(min=1, help="A shape of your own; may repeat.")] = None,
    v_dim: Annotated[int | None, Option(min=1, help="By default the head size.")] = None,
    batch: Annotated[int | None, Option(min=1, help="By default 1.")] = None,
    q_heads: Annotated[int | None, Option(min=1, help="By default 16.")] = None,
    kv_heads: Annotated[int | None, Option(min=1, help="By default the query heads.")] = None,
    q_len: Annotated[list[int] | None, Option(min=1, help="By default 4096; may repeat.")] = None,
    kv_len: Annotated[int | None, Option(min=1, help="By default the query length.")] = None,
    kv_format: Annotated[str | None, Option(help="Such as q8_0; by default the dtype.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Keys that each query selects.")] = None,
    causal: Annotated[bool, Option("--causal")] = False,
    v_in_k: Annotated[bool, Option("--v-in-k", help="V is the leading columns of K.")] = False,
    backward: Annotated[bool, Option("--backward", help="The backward pass as well.")] = False,
    heads_first: Annotated[bool, Option("--heads-first", help="Stored as (batch, heads, seq, dim).")] = False,
) -> None: ...


def takes_shapes(command: Callable[..., None], by_name_only: Sequence[Any] = ()) -> Callable[..., None]:
    """Puts the shape flags in place of the command's first parameter, which gets the rows they describe."""
    flags, own = signature(_shape_flags).parameters, list(signature(command).parameters.values())[1:]

    @wraps(command)
    def with_flags(**given: Any) -> None:
        shape = {name: value for name in flags if (value := given.pop(name))}
        names = shape.pop("names", [])
        if shape and names:
            fail(f"give either rows ({', '.join(names)}) or a shape by flags, not both")
        try:
            command(_custom_rows(shape) if shape else _named_rows(names, by_name_only), **given)
        except (ValueError, ArithmeticError, OSError, torch.OutOfMemoryError) as problem:
            fail(problem)

    parameters = [*flags.values(), *own]
    with_flags.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _named_rows(names: list[str], by_name_only: Sequence[Any]) -> list[Any]:
    rows = [*scoreboard(), *(by_name_only if names else ())]
    known = dict.fromkeys([*(row.group for row in rows), *(row.name for row in rows)])
    for name in names:
        if name not in known:
            fail(f"{name!r} is no row or group; use one of {', '.join(known)}")
    return [row for row in rows if not names or {row.name, row.group} & {*names}]


def _custom_rows(shape: dict[str, Any]) -> list[Row]:
    if "head_dim" not in shape:
        fail(f"--{next(iter(shape)).replace('_', '-')} describes a shape, which also needs --head-dim")
    heads = shape.get("q_heads", 16)
    rows = []
    for dim in shape["head_dim"]:
        for q_len in shape.get("q_len", [4096]):
            usual = {"batch": 1, "q_heads": heads, "kv_heads": heads, "kv_len": q_len, "v_dim": dim}
            rows.append(
                Row(f"d{dim}-q{q_len}", "custom", **usual | shape | {"head_dim": dim, "q_len": q_len})
            )
    for row in rows:
        _check_sizes(row)
        _check_cache(row)
    return rows


def _check_sizes(row: Row) -> None:
    """Before any tensor is made."""
    for flags, size, limit in (
        ("--head-dim", row.head_dim, MAX_HEAD_DIM),
        ("--v-dim", row.v_dim, MAX_HEAD_DIM),
        ("--q-len", row.q_len, MAX_LENGTH),
        ("--kv-len", row.kv_len, MAX_LENGTH),
        ("--kv-heads", row.kv_heads, row.q_heads),
        ("--batch × --q-len × --q-heads", row.batch * row.q_len * row.q_heads, MAX_ROWS),
        ("--batch × --kv-len × --kv-heads", row.batch * row.kv_len * row.kv_heads, _MOST_KEYS),
    ):
        if size > limit:
            fail(f"{flags} is {size}; use {limit} or less")
    if row.top_k > row.kv_len:
        fail(f"--top-k {row.top_k} is more than the {row.kv_len} keys; lower it, or raise --kv-len")
    if row.v_in_k and row.v_dim > row.head_dim:
        fail(f"--v-dim {row.v_dim} is wider than K, its source with --v-in-k; use {row.head_dim} or less")


def _check_cache(row: Row) -> None:
    block = with_names({"format": "--kv-format"}, format_named, row.kv_format).block
    for flag, dim in (("--head-dim", row.head_dim), ("--v-dim", row.v_dim)):
        if dim % block:
            fail(f"{flag} {dim} is not whole blocks of {row.kv_format}; use a multiple of {block}")
    if row.backward and (row.top_k or row.kv_format != "f16"):
        flag = f"--top-k {row.top_k}" if row.top_k else f"--kv-format {row.kv_format}"
        fail(f"--backward is given with {flag}, which has no gradients; leave one of them out")
