"""A call's functions on one block of scores, which is (batch, tokens, heads, keys)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.mods.graph import BOOL, DOUBLE, FLOAT, INDICES, INT, NARROWINGS, Node
from anyhead._spec.mods.parsing import Mod
from anyhead._spec.mods.traced import EMPTY, FULL, PARTIAL, Mods

Indices = tuple[Tensor, Tensor, Tensor, Tensor]  # batch, head, query and key, which broadcast to the block

_DTYPES = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float32, DOUBLE: torch.float64}
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "cast": Tensor.detach,
}


def modified(call: Call, indices: Indices, visible: Tensor, scores: Tensor) -> Tensor:
    if (mod := call.score_mod) is None:
        return scores
    result, valid = _evaluated(call, mod, indices, scores, (mod.result, mod.valid))
    _check_valid("score_mod", valid, visible)
    return scores.copy_(result)


def through_score_mod(
    call: Call, indices: Indices, scores: Tensor, ds: Tensor, to_captured: Sequence[Tensor | None]
) -> Tensor:
    """The gradient of the scores that it took. Those of its tensors are added to."""
    mod = call.score_mod
    assert mod is not None
    for read in mod.reads:
        if (sums := to_captured[read.tensor]) is not None and read.derivative is not None and sums.numel():
            derivative, element, ok = _evaluated(
                call, mod, indices, scores, (read.derivative, read.element, read.ok)
            )
            terms = (ds * derivative).where(ds != 0, 0).sum_to_size(element.shape)
            sums.view(-1).index_add_(0, element.where(ok, 0).flatten(), terms.where(ok, 0).flatten())
    if mod.derivative is None:
        return ds
    return (ds * _evaluated(call, mod, indices, scores, (mod.derivative,))[0]).where(ds != 0, 0)


def block_kinds(call: Call, batch: Tensor, position: Tensor) -> Tensor:
    """For each query. The last column is for the keys past the mask's."""
    blocks = call.block_mask
    assert blocks is not None
    batches, heads, rows = blocks.partial_counts.shape
    columns, is_inside = cdiv(blocks.keys, blocks.block_k), (position >= 0) & (position < blocks.positions)
    kinds = torch.full((*position.shape[:2], heads, columns + 1), EMPTY, dtype=torch.uint8)
    row = position.where(is_inside, 0) // blocks.block_q
    at = ((batch + call.first_sequence) % batches, torch.arange(heads), row)
    for kind, counts, indices in blocks.lists if rows else ():
        listed = indices[at].long()
        is_used = (torch.arange(listed.shape[3]) < counts[at][..., None]) & (listed >= 0) & (listed < columns)
        kinds.scatter_(3, listed.where(is_used, columns), kind)
    kinds[..., columns] = PARTIAL
    return kinds.where(is_inside[..., None], PARTIAL)


def left_by_blocks(call: Call, kinds: Tensor, indices: Indices, in_window: Tensor) -> Tensor:
    """Whether the BlockMask leaves each score visible."""
    blocks, mod, key = call.block_mask, call.mask_mod, indices[3]
    assert blocks is not None and mod is not None
    column = (key // blocks.block_k).where((key >= 0) & (key < blocks.keys), kinds.shape[3] - 1)
    kinds = kinds.gather(3, column.expand(*kinds.shape[:3], -1))
    if not (is_partial := (kinds == PARTIAL) & in_window).any():
        return kinds == FULL
    result, valid = _evaluated(call, mod, indices, None, (mod.result, mod.valid))
    _check_valid("mask_mod", valid, is_partial)
    return (kinds == FULL) | (is_partial & result)


def _check_valid(name: str, valid: Tensor, used: Tensor) -> None:
    if not valid.all() and (used & ~valid).any():
        raise IndexError(
            f"{name} indexes past a captured tensor, or divides an integer by 0; clamp that value"
        )


def _evaluated(
    call: Call, mod: Mod, indices: Indices, scores: Tensor | None, results: Sequence[int]
) -> list[Tensor]:
    """A value is dropped after its last use, since it may be as large as the block."""
    assert call.mods is not None
    nodes, order = mod.graph.nodes, mod.graph.needed_for(results)
    given = {"score": scores, **dict(zip(INDICES, indices, strict=True))}
    last_uses = {operand: at for at in order for operand in nodes[at].args if operand not in results}
    values: dict[int, Tensor] = {}
    for at in order:
        node = nodes[at]
        value = given.get(node.op)
        value = _value_of(node, call.mods, [values[x] for x in node.args]) if value is None else value
        values[at] = value.to(_DTYPES[node.kind])
        for operand in {x for x in node.args if last_uses.get(x) == at}:
            del values[operand]
    return [values[at] for at in results]


def _value_of(node: Node, mods: Mods, operands: list[Tensor]) -> Tensor:
    op, dtype = node.op, _DTYPES[node.kind]
    detail: Any = node.detail
    if op == "constant":
        return torch.tensor(detail, dtype=torch.float64)
    if op == "number":
        return torch.tensor((mods.ints if node.kind == INT else mods.floats)[detail], dtype=dtype)
    if op == "size":
        return torch.tensor(mods.captured[detail[0]].shape[detail[1]])
    if op == "read":
        tensor, (ok, *indices) = mods.captured[detail], operands
        return tensor[tuple(x.where(ok, 0) for x in indices)] if tensor.numel() else torch.zeros_like(ok)
    if op in NARROWINGS:
        return operands[0].to(NARROWINGS[op])
    return (_RENAMED.get(op) or getattr(torch, op))(*operands)
