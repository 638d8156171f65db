"""K and V as the arguments of a torch op, which can be no `Quantized` or `Paged`."""

from typing import Any, NamedTuple

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized, elements_in

PAIR_SCHEMA = (
    "Tensor k, str? k_format, Tensor? k_scale, Tensor? k_table, "
    "Tensor v, str? v_format, Tensor? v_scale, Tensor? v_table, bool shares_table"
)


def _taken_apart(value: KeysOrValues) -> tuple[Tensor, str | None, Tensor | None, Tensor | None]:
    stored, table = (value.pages, value.table) if isinstance(value, Paged) else (value, None)
    if isinstance(stored, Quantized):
        return stored.data, stored.format, stored.scale, table
    return stored, None, None, table


def _put_together(
    data: Tensor, format: str | None, scale: Tensor | None, table: Tensor | None
) -> KeysOrValues:
    stored = data if format is None else Quantized(data, format, scale)
    return stored if table is None else Paged(stored, table)


class PairParts(NamedTuple):
    k: Tensor
    k_format: str | None
    k_scale: Tensor | None
    k_table: Tensor | None
    v: Tensor
    v_format: str | None
    v_scale: Tensor | None
    v_table: Tensor | None
    shares_table: bool  # given twice, a compiler may build it twice, and V would no longer lie within K

    @staticmethod
    def of(k: KeysOrValues, v: KeysOrValues) -> "PairParts":
        data, format, scale, table = _taken_apart(v)
        shared = isinstance(k, Paged) and k.table is table
        return PairParts(*_taken_apart(k), data, format, scale, None if shared else table, shared)

    @staticmethod
    def leading(arguments: tuple[Any, ...]) -> tuple["PairParts", tuple[Any, ...]]:
        count = len(PairParts._fields)
        return PairParts(*arguments[:count]), arguments[count:]

    def joined(self) -> tuple[KeysOrValues, KeysOrValues]:
        table = self.k_table if self.shares_table else self.v_table
        return _put_together(*self[:4]), _put_together(self.v, self.v_format, self.v_scale, table)

    @property
    def v_dim(self) -> int:
        return self.v.shape[-1] if self.v_format is None else elements_in(self.v.shape[-1], self.v_format)
