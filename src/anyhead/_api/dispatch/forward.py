"""Plans a checked call and launches its kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch import listening
from anyhead._api.dispatch.fallback import as_it_stands, with_fallback
from anyhead._api.dispatch.modes import current_mode
from anyhead._planning import planner
from anyhead._spec.call import Call, used_strides
from anyhead._spec.plan import Plan
from anyhead._spec.problem import describe
from anyhead._spec.target import KB, Gpu, Nvidia, Target, best_device, target_of

if TYPE_CHECKING:
    from anyhead._runtime.compiler import Launch
    from anyhead._runtime.launcher import Replay


class Run(NamedTuple):
    replay: "Replay | None"
    results: list[Tensor]  # that were allocated for it
    overwritten: list[Tensor]  # among the inputs
    zeros: Sequence[Tensor]  # the results that began so


class Recording(NamedTuple):
    """What the kernels did during a call. A replay takes the inputs' addresses, and then the results'."""

    addresses: list[int]
    runs: list[Run]


recording: ContextVar[Recording | None] = ContextVar("anyhead_recording", default=None)
_INTERPRETED_AS = Nvidia(80, 163 * KB, processors=2, is_interpreted=True)  # its programs run in turn


def plan_for(call: Call, target: Target | None = None) -> Plan:
    return planner.plan(describe(call), target or target_for(call.q.device), current_mode().family)


def execute(
    call: Call, plan: Plan | None = None, before: "Sequence[Launch]" = (), overwritten: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor | None]:
    """`plan` takes the place of the planner's. The launches `before` may change the `overwritten` inputs."""
    if call.q.is_meta:
        return _allocate(call)
    run = partial(_execute, call, before, overwritten)
    return run(plan) if plan else with_fallback(run, partial(plan_for, call), target_for(call.q.device))


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """Whatever the caller's defaults are. Naming a device slows each operation, so that is done at need."""
    may_differ = torch._C._len_torch_function_stack() or torch._C._get_default_device() != "cpu"
    with torch.autocast("cpu", enabled=False), torch.device("cpu") if may_differ else nullcontext():
        yield


def _execute(
    call: Call, before: "Sequence[Launch]", overwritten: Sequence[Tensor], plan: Plan
) -> tuple[Tensor, Tensor | None]:
    device = call.q.device
    out, lse = _allocate(call)
    if out.numel() == 0 or call.sees_no_key:
        out.zero_()
        call.fill_empty_rows(lse)
    elif plan.family == "cpu":
        from anyhead._kernels.cpu import attend as cpu

        with on_the_cpu():
            result = cpu.result_of(call, out, lse)
            out = out if result is out else _in_place_of(out, result, call)
    else:
        results = [x for x in (out, lse) if x is not None and x is not call.out]
        given = [*overwritten] if call.out is None else [*overwritten, out]
        launch([*before, *_launches(call, plan, out, lse)], device, results, given, (), call)
    if listening.listener:
        listening.tell_of(call, plan.kernel + " in 8 bits" * plan.eight_bits)
    return out, lse


def _in_place_of(out: Tensor, result: Tensor, call: Call) -> Tensor:
    """Detached, since autograd would not let a view be changed in place."""
    if call.out is None and call.in_any_layout:
        return result.detach()
    if call.out is None and used_strides(result) == used_strides(out):
        return result.as_strided(out.shape, out.stride()).detach()
    return out.copy_(result)


def launch(
    launches: "list[Launch]",
    device: torch.device,
    results: list[Tensor],
    given: list[Tensor],
    zeros: Sequence[Tensor] = (),
    call: Call | None = None,
) -> None:
    """Runs launches that fill new `results` and overwrite `given` inputs, and records them for a replay."""
    from anyhead._runtime import launcher

    record = recording.get() or Recording([], [])
    addresses = record.addresses + [x.data_ptr() for x in results]
    subject = f" for head size {call.k.dim} in {str(call.q.dtype).removeprefix('torch.')}" if call else ""
    record.runs.append(Run(launcher.run(launches, device, addresses, subject), results, given, zeros))


def planned_launches(call: Call, target: Target, plan: Plan | None = None) -> "list[Launch]":
    """What the call would launch on a GPU. With meta tensors this needs no card and no memory."""
    return _launches(call, plan or plan_for(call, target), *_allocate(call))


def _launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> "list[Launch]":
    return list(import_module(f"anyhead._kernels.{plan.kernel}.launch").launches(call, plan, out, lse))


def _allocate(call: Call) -> tuple[Tensor, Tensor | None]:
    q = call.q
    batch, q_len, heads, _ = q.shape
    lse = None
    if call.return_lse or call.return_max_logit:
        lse = q.new_empty(*[2] * call.return_max_logit, batch, heads, q_len, dtype=sum_dtype(q))
    return q.new_empty(batch, q_len, heads, call.v.dim) if call.out is None else call.out, lse


def gpu_for(device: torch.device) -> Gpu | None:
    """The target whose kernels take tensors on this device, if any does."""
    target = target_for(device) if device.type in ("cpu", "cuda") else None
    return target if isinstance(target, Gpu) else None


def target_for(device: torch.device) -> Target:
    if device.type == "meta":
        device = best_device()
    if device.type == "cpu" and current_mode().family in planner.INTERPRETABLE:
        from anyhead._runtime import compat

        if compat.INTERPRETED:
            return _INTERPRETED_AS
    target, spare = target_of(device), current_mode().spare_processors
    if spare and isinstance(target, Gpu):
        target = replace(target, processors=max(target.processors - spare, 1))
    return as_it_stands(target)
