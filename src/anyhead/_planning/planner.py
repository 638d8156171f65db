"""Chooses a kernel. What is supported and what runs are decided here, by the same code."""

from dataclasses import replace
from functools import lru_cache

import torch

from anyhead._planning import fwd_portable, registry
from anyhead._planning.entries import SAFE_RULE, ForwardKernel, Pick
from anyhead._planning.tables import table
from anyhead._spec.plan import BackwardPlan, Config, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Cpu, Gpu, Nvidia, Target

FAMILIES = (*registry.GPU_FAMILIES, "cpu")
INTERPRETABLE = ("mma", "tile")
generation = 0  # of the tables: a plan made in an earlier one is stale


@lru_cache(maxsize=4096)
def plan(problem: Problem, target: Target, forced: str | None = None) -> Plan:
    if not problem.eight_bits:
        return _plan(problem, target, forced)
    if _has_int8(target, forced) and not _precision_refusal(problem):
        found = _plan(problem, target, forced)
        products = "Q·K is in int8" + " and P·V in fp8" * (found.family == "hopper")
        return replace(found, reason=f"{found.reason}; {products}", eight_bits=True)
    found, bits = _plan(problem._replace(eight_bits=False), target, forced), 8 * problem.dtype.itemsize
    lack = f"{found.family} has no 8-bit products on {target.name}, so it computes in {bits} bits"
    return replace(found, reason=f"{found.reason}; {lack}")


def _has_int8(target: Target, forced: str | None) -> bool:
    """From sm_100 to sm_110, 16-bit products have the faster instruction."""
    is_suited = isinstance(target, Nvidia) and target.capability >= 80 and not 100 <= target.capability < 120
    return is_suited and forced in (None, "hopper", "mma")


def _plan(problem: Problem, target: Target, forced: str | None) -> Plan:
    if forced is not None and (objection := refusal(forced, problem, target)):
        raise ValueError(f"use_kernel({forced!r}) cannot serve this call: {objection}; use another family")
    asked = "use_kernel asked for it" if forced else ""
    if isinstance(target, Cpu):
        reason = asked or "the tensors are on the CPU, where PyTorch's operations do the work"
        return Plan("cpu", "cpu", None, reason, target.name)
    if objection := _precision_refusal(problem):
        raise ValueError(f"{objection}; convert q, k and v to float32, or move them to the CPU")
    objections: list[str] = []
    for family in [forced] if forced else registry.GPU_FAMILIES:
        kernel = registry.kernel_for(family, problem, target)
        if forced or not (objection := kernel.refusal(problem, target) or kernel.drawback(problem, target)):
            break
        objections.append(objection)
    reason = asked or "; ".join(objections) or kernel.merit
    if problem.eight_bits:  # no table knows of them
        return kernel.plan(problem, target, reason, lambda key, safe: (safe, SAFE_RULE))
    chosen = kernel.plan(problem, target, reason, _from_tables(kernel, target))
    may_give_way = kernel.is_default and chosen.tuning == SAFE_RULE
    if may_give_way and table.has_own_row(target, family, fwd_portable.planned_key(family, problem)):
        portable = registry.portable_kernel(family)
        return portable.plan(problem, target, reason, _from_tables(portable, target))
    return chosen


def _from_tables(kernel: ForwardKernel, target: Gpu) -> Pick:
    def pick(key: TableKey, safe: Config) -> tuple[Config, str]:
        return (kernel.table and table.lookup(target, kernel.table.family, key)) or (safe, SAFE_RULE)

    return pick


def replanned(current: Plan, problem: Problem, target: Gpu, config: Config | None) -> Plan:
    """The same kernel with this config, shrunk if it must be; or with None, as it is without any table."""
    kernel = registry.kernel_of(current)
    return kernel.plan(
        problem, target, current.reason, lambda key, safe: (config, "given") if config else (safe, SAFE_RULE)
    )


@lru_cache(maxsize=1024)
def backward_plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    problem = problem.in_any_batch() if problem.batch_invariant else problem
    kernel = next(kernel for kernel in registry.BACKWARD if kernel.claims(problem, target, forced))
    return kernel.plan(problem, target, forced)


def refusal(family: str, problem: Problem, target: Target) -> str | None:
    if family == "cpu":
        return None if isinstance(target, Cpu) else f"it needs CPU tensors, and these are on {target.name}"
    if not isinstance(target, Gpu):
        interpreter = " (or TRITON_INTERPRET=1)" if family in INTERPRETABLE else ""
        return f"it needs GPU tensors{interpreter}, and these are on the CPU"
    return _precision_refusal(problem) or registry.kernel_for(family, problem, target).refusal(
        problem, target
    )


def reread_tables() -> None:
    global generation
    generation += 1
    table.forget()
    plan.cache_clear()


def _precision_refusal(problem: Problem) -> str | None:
    if torch.float64 in (problem.dtype, problem.k_format.dtype, problem.v_format.dtype):
        return "q, k or v is float64, which only the cpu family takes"
    return None
