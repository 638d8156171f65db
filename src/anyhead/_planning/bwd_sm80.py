"""Plans for `bwd_sm80`."""

from dataclasses import replace

from anyhead._kernels.bwd_sm80.config import BwdSm80Config
from anyhead._planning import bwd_portable, sm80
from anyhead._planning.entries import BackwardKernel
from anyhead._spec.plan import BackwardPlan, Multiply
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

# The fastest first, as (rows that are held, rows of a step, warps, CTAs on an SM).
_TILES = (
    (128, 32, 4, 2),
    (64, 64, 4, 2),
    (64, 32, 4, 2),
    (128, 32, 8, 1),
    (64, 16, 4, 2),
    (64, 32, 4, 1),
    (64, 16, 4, 1),
)


def _claims(problem: Problem, target: Gpu, forced: str | None) -> bool:
    return (
        forced != "tile"
        and sm80.serves(problem, target)
        and bwd_portable.is_plain(problem)
        and problem.head_dim % 8 == problem.v_dim % 8 == 0
    )


def _plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    """It is `bwd_portable`'s, if no tile fits."""
    assert isinstance(target, Nvidia)
    portable = bwd_portable.KERNEL.plan(problem, target, forced)
    for passes in (("q", "kv"), ("q", "k", "v")):
        found = (_config(problem, target, which, portable.multiply is Multiply.TURING) for which in passes)
        if len(configs := tuple(filter(None, found))) == len(passes):
            return replace(portable, kernel=KERNEL.name, passes=passes, configs=configs)
    return portable


def _config(problem: Problem, target: Nvidia, which: str, is_turing: bool) -> BwdSm80Config | None:
    """The constants are from the compiler's counts of registers."""
    dims = problem.head_dim, problem.v_dim
    for rows, step, warps, ctas in _TILES:
        per_row = sum(dims[name == "v"] for name in which) + 2 * step + (56 if which == "q" else 12)
        tiles, loads = (
            rows // warps // 16,
            sum(sm80.load_registers(step, dim, warps, is_turing) for dim in dims),
        )
        columns = sm80.columns_in_registers(
            50 + tiles * per_row // 2 + loads, warps, ctas, 8 * tiles, max(dims)
        )
        config = BwdSm80Config(rows, step, warps, ctas, columns or 0)
        shared_bytes = config.buffers(*dims, which).end + sm80.TRITONS_BYTES
        if columns is not None and shared_bytes <= target.shared_bytes_of(ctas):
            return config
    return None


KERNEL: BackwardKernel = BackwardKernel("bwd_sm80", _plan, _claims)
