"""Chooses a family. What is supported and what runs are decided here, by the same code."""

from functools import lru_cache

import torch

from anyhead._planning import hopper, mma
from anyhead._spec.plan import Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Cpu, Target

FAMILIES = ("hopper", "mma", "cpu")


@lru_cache(maxsize=4096)
def plan(problem: Problem, target: Target, forced: str | None = None) -> Plan:
    if forced is not None:
        if refusal := _refusal(forced, problem, target):
            raise ValueError(f"use_kernel({forced!r}) cannot serve this call: {refusal}; use another family")
        return _plan_for(forced, problem, target, "use_kernel asked for it")
    if isinstance(target, Cpu):
        return _plan_for("cpu", problem, target, "the tensors are on the CPU")
    if refusal := _refusal("mma", problem, target):
        raise ValueError(f"{refusal}; convert q, k and v to float32, or move them to the CPU")
    if objection := hopper.refusal(problem, target) or hopper.drawback(problem, target):
        return _plan_for("mma", problem, target, f"the portable kernel, because {objection}")
    return _plan_for(
        "hopper", problem, target, "TMA can address these tensors, and the queries fill its tiles"
    )


def _refusal(family: str, problem: Problem, target: Target) -> str | None:
    if family == "cpu":
        return None if isinstance(target, Cpu) else f"it needs CPU tensors, and these are on {target.name}"
    if isinstance(target, Cpu):
        interpreter = " (or TRITON_INTERPRET=1)" if family == "mma" else ""
        return f"it needs GPU tensors{interpreter}, and these are on the CPU"
    if torch.float64 in (problem.dtype, problem.k_format.dtype, problem.v_format.dtype):
        return "q, k or v is float64, which only the cpu family takes"
    return hopper.refusal(problem, target) if family == "hopper" else None


def _plan_for(family: str, problem: Problem, target: Target, reason: str) -> Plan:
    if isinstance(target, Cpu):
        return Plan("cpu", None, reason, target.name)
    return (hopper.plan if family == "hopper" else mma.plan)(problem, target, reason)
