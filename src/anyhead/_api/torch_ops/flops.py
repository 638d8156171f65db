"""What `FlopCounterMode` counts for the ops. As for PyTorch's attention, a mask takes nothing off."""

import math
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.torch_ops.library import is_stand_in
from anyhead._spec.options import Options

_COUNTER = "torch.utils.flop_counter"


def forward_flops(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> int:
    """Q·K and P·V."""
    return 2 * _scores(q, k, options) * (q.shape[-1] + v.shape[-1])


def backward_flops(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> int:
    """Q·K again, and the gradients of P, V, Q and K."""
    return 2 * _scores(q, k, options) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _scores(q: Tensor, k: KeysOrValues, options: Options) -> int:
    packing, rows = options.packing, math.prod(q.shape[:-1])
    if options.kv_indices is not None:
        return rows * options.kv_indices.shape[-1]
    kv_lens, q_starts = options.kv_lens, None if packing is None else packing.q_starts
    if kv_lens is None and packing is not None:
        kv_lens = (packing.q_starts if packing.kv_starts is None else packing.kv_starts).diff()
    if kv_lens is None or kv_lens.is_meta or is_stand_in(kv_lens):
        return rows * ((packing and packing.max_kv_len) or k.shape[-3])
    q_lens = q.shape[1] if q_starts is None else q_starts.diff()
    return q.shape[-2] * int((q_lens * kv_lens.long().clamp(0, k.shape[-3])).sum())


def count_as(op: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the op's arguments."""

    def register(counter: ModuleType) -> None:
        counter.register_flop_formula(op.overloadpacket, get_raw=True)(
            lambda *arguments, out_val=None: formula(*arguments)
        )

    if _COUNTER in sys.modules:
        register(sys.modules[_COUNTER])
    else:
        _on_import.waiting.append(register)


class _OnImport:
    """The counter's module imports Triton, which `import anyhead` must not. So the formulas wait for it."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[ModuleType], None]] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            loader: Any = spec.loader

            def run(module: ModuleType, usual: Callable[[ModuleType], None] = loader.exec_module) -> None:
                usual(module)
                for register in self.waiting:
                    register(module)

            loader.exec_module = run
        return spec


_on_import = _OnImport()
sys.meta_path.insert(0, _on_import)
