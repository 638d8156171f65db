"""Chooses a family. What is supported and what runs are decided here, by the same code."""

from functools import lru_cache

import torch

from anyhead._planning import fwd_decode, fwd_latent_sm90, fwd_portable, fwd_sm90
from anyhead._planning.tables import table
from anyhead._spec.plan import Config, FwdDecodeConfig, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Cpu, Gpu, Target

FAMILIES = ("hopper", "mma", "turing", "tile", "cpu")
INTERPRETABLE = ("mma", "tile")
generation = 0  # of the tables: a plan made in an earlier one is stale


@lru_cache(maxsize=4096)
def plan(problem: Problem, target: Target, forced: str | None = None) -> Plan:
    if forced is not None:
        if objection := refusal(forced, problem, target):
            raise ValueError(
                f"use_kernel({forced!r}) cannot serve this call: {objection}; use another family"
            )
        return plan_on(forced, problem, target, "use_kernel asked for it")
    if isinstance(target, Cpu):
        return plan_on(
            "cpu", problem, target, "the tensors are on the CPU, where PyTorch's operations do the work"
        )
    if objection := _precision_refusal(problem):
        raise ValueError(f"{objection}; convert q, k and v to float32, or move them to the CPU")
    if not (objection := fwd_sm90.refusal(problem, target) or fwd_sm90.drawback(problem, target)):
        return plan_on(
            "hopper", problem, target, "TMA can address these tensors, and the queries fill its tiles"
        )
    objections = [objection]
    for family in ("mma", "turing"):
        if not (objection := fwd_portable.refusal(family, problem, target)):
            return plan_on(family, problem, target, "; ".join(objections))
        objections.append(objection)
    return plan_on("tile", problem, target, "; ".join(objections))


def plan_on(family: str, problem: Problem, target: Target, reason: str, config: Config | None = None) -> Plan:
    """The plan on a family that can serve the problem; with `config`, in place of the tables' choice."""
    if isinstance(target, Cpu):
        return Plan("cpu", None, reason, target.name)
    if family == "hopper":
        return (
            fwd_latent_sm90.plan(problem, target, reason)
            if fwd_latent_sm90.fits(problem)
            else fwd_sm90.plan(problem, target, reason, config)
        )
    if isinstance(config, FwdDecodeConfig) if config else _decodes(family, problem, target):
        return fwd_decode.plan(problem, target, reason, config)
    return fwd_portable.plan(family, problem, target, reason, config)


def _decodes(family: str, problem: Problem, target: Gpu) -> bool:
    return family == "mma" and fwd_decode.is_faster(problem) and fwd_decode.serves(problem, target)


def untuned(family: str, problem: Problem, target: Gpu) -> Plan:
    """The plan that there would be without any table."""
    config: Config | None
    if family == "hopper":
        config = (
            fwd_latent_sm90.CONFIG if fwd_latent_sm90.fits(problem) else fwd_sm90.safe_config(problem, target)
        )
    elif _decodes(family, problem, target):
        config = fwd_decode.safe_config(problem, target)
    else:
        config = fwd_portable.safe_config(
            family, problem.in_any_batch() if problem.batch_invariant else problem
        )
    return plan_on(family, problem, target, "the tables are left out", config)


def refusal(family: str, problem: Problem, target: Target) -> str | None:
    if family == "cpu":
        return None if isinstance(target, Cpu) else f"it needs CPU tensors, and these are on {target.name}"
    if not isinstance(target, Gpu):
        interpreter = " (or TRITON_INTERPRET=1)" if family in INTERPRETABLE else ""
        return f"it needs GPU tensors{interpreter}, and these are on the CPU"
    own = (
        fwd_sm90.refusal(problem, target)
        if family == "hopper"
        else fwd_portable.refusal(family, problem, target)
    )
    return _precision_refusal(problem) or own


def reread_tables() -> None:
    global generation
    generation += 1
    table.forget()
    plan.cache_clear()


def _precision_refusal(problem: Problem) -> str | None:
    if torch.float64 in (problem.dtype, problem.k_format.dtype, problem.v_format.dtype):
        return "q, k or v is float64, which only the cpu family takes"
    return None
