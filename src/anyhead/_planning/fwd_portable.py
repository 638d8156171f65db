"""Plans for `fwd_portable`, in each of its three families."""

from functools import partial

import torch

from anyhead._planning import sm90
from anyhead._planning.entries import ForwardKernel, Pick
from anyhead._planning.fwd_portable_fitting import fitted, sliced
from anyhead._planning.fwd_portable_tuning import MANY_ROWS, candidates, key_for, storage_of, table_format
from anyhead._planning.split_kv import with_splits
from anyhead._spec.chunks import cdiv, padded, power_of_two_above
from anyhead._spec.codes import CODES_OF_A_STEP
from anyhead._spec.plan import Multiply, Plan, PortableConfig, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Amd, Gpu, Nvidia

FAMILIES = ("mma", "turing", "tile")  # the fastest first
_NAME = "fwd_portable"


def refusal(family: str, problem: Problem, target: Gpu) -> str | None:
    if (objection := _hardware_refusal(family, target)) or family != "turing":
        return objection
    assert isinstance(target, Nvidia)
    if not target.runs_gluon:
        return "turing needs Gluon, which fails with this Triton"
    return None if problem.dtype == torch.float16 else f"turing multiplies in float16, not {problem.dtype}"


def _hardware_refusal(family: str, target: Gpu) -> str | None:
    if family == "mma":
        has_them = target.capability >= 80 if isinstance(target, Nvidia) else target.has_matrix_units
        return None if has_them else f"mma has no matrix instructions on {target.name}"
    if family == "turing":
        has_them = isinstance(target, Nvidia) and target.capability >= 75
        return None if has_them else f"turing needs the tensor cores of sm_75 or later, not {target.name}"
    if isinstance(target, Amd) and target.architecture == "cdna":
        return f"Triton makes matrix instructions of every product on {target.name}, so tile is mma there"
    return None


def _runs_on(family: str, target: Gpu) -> bool:
    return _hardware_refusal(family, target) is None


def planned_key(family: str, problem: Problem) -> TableKey:
    """The key that its plan would have."""
    return key_for(family, problem.in_any_batch() if problem.batch_invariant else problem)


def _plan(family: str, problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    problem = problem.in_any_batch() if problem.batch_invariant else problem
    if problem.eight_bits:  # its estimates take a head in numbers
        problem = problem.in_codes(has_v=False)._replace(head_dim=padded(problem.head_dim, CODES_OF_A_STEP))
    key = key_for(family, problem)
    config, tuning = pick(key, _safe_config(family, problem))
    assert isinstance(config, PortableConfig)
    multiply = multiply_for(family, problem, target)
    config = fitted(config, problem, target, multiply)
    unsplit = Plan(
        _NAME,
        family,
        config,
        reason,
        target.name,
        tuning,
        key,
        pdl=target.has_pdl,
        multiply=multiply,
        drops_fences=_drops_fences(family, config, target),
    )
    if problem.batch_invariant:
        return unsplit
    slices = cdiv(problem.v_dim, config.v_slice or problem.v_dim)
    return with_splits(unsplit, problem, target, config.programs_per_processor, slices)


def _drops_fences(family: str, config: PortableConfig, target: Gpu) -> bool:
    """If Gluon has failed, the cause may be the PTX hook. So the last resort does without that too."""
    may_rewrite = sm90.is_sm90(target) and target.runs_gluon
    return may_rewrite and family == "mma" and config.block_q >= 64


def multiply_for(family: str, problem: Problem, target: Gpu) -> Multiply:
    if family == "turing":
        return Multiply.TURING
    if isinstance(target, Nvidia):
        if family == "tile":
            return Multiply.SWIZZLED_FMA if target.runs_gluon else Multiply.FMA
        return Multiply.SPLIT_FP32 if problem.dtype == torch.float32 else Multiply.AS_GIVEN
    if family == "tile":  # RDNA2 has a two-element fp16 dot product
        return (
            Multiply.AS_GIVEN
            if problem.dtype == torch.float16 and not target.has_matrix_units
            else Multiply.FMA
        )
    return Multiply.MFMA_16 if target.architecture == "cdna" else Multiply.AS_GIVEN


def _safe_config(family: str, problem: Problem) -> PortableConfig:
    """Tiles whose accumulators fit the registers."""
    rows, width = problem.rows, padded(max(problem.head_dim, problem.v_dim))
    block_q = 16 if rows <= 16 else 64
    if family == "tile":
        config = PortableConfig(min(max(power_of_two_above(rows), 2), 32), 32, 4, 1, programs_per_processor=2)
        return config if width <= 128 else sliced(config, problem, 64, 128)
    if problem.dtype == torch.float32:
        config = PortableConfig(block_q, 32, 4, 2)
        return config if width <= 128 else sliced(config, problem, 64, 128)
    if width > 576 or problem.v_dim > 512:
        return sliced(PortableConfig(block_q, 64, 4, 2), problem, 128, 256)
    if problem.kv_len <= 128 and width <= 128 and problem.batch * problem.kv_heads * rows <= MANY_ROWS:
        return PortableConfig(16, 128, 4, 1)  # one step, in as many programs as there can be
    if rows <= 16 and "blocks" in storage_of(problem):
        # These loads are not pipelined: many programs hide them.
        warps = 2 if width <= 128 else 4 if width <= 256 else 8
        return PortableConfig(16, 32, warps, 1, programs_per_processor=8 // warps)
    if rows > MANY_ROWS and width <= 128 and family == "mma":
        return PortableConfig(
            128, 64, 4 if width <= 80 and not (problem.biased or problem.has_k_scale) else 8, 3
        )
    warps = 8 if block_q * problem.v_dim > 64 * 256 else 4
    # A step with few bytes is bound by its latency. A second program hides that, if each has a few steps.
    is_latency_bound = (
        rows <= 64 and width <= 80 and problem.batch * problem.kv_heads * problem.kv_len > 2**15
    )
    resident = 2 if (block_q == 16 and width <= 256) or is_latency_bound else 1
    return PortableConfig(block_q, 64 if width <= 128 else 32, warps, 3, programs_per_processor=resident)


KERNELS = tuple(
    ForwardKernel(
        name=_NAME,
        family=family,
        plan=partial(_plan, family),
        refusal=partial(refusal, family),
        candidates=candidates,
        table=table_format(family, partial(_runs_on, family)),
    )
    for family in FAMILIES
)
