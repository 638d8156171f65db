"""An override gives PyTorch the calls that anyhead cannot serve, and says why. No function of ours does."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyhead._api.dispatch import listening
from anyhead._runtime.releases import CompilerError
from anyhead._spec.call import MAX_HEAD_DIM

REFUSALS = (TypeError, ValueError, NotImplementedError, ImportError, CompilerError)

_warned_of: set[str] = set()
_unusable: dict[torch.device, str] = {}  # each call would otherwise wait for the compiler to fail again


def why_not(query: Any, key: Any, value: Any) -> str | None:
    """The limits that a compiled program would meet only as it runs, too late to hand the call back."""
    if not (isinstance(query, Tensor) and isinstance(value, Tensor)) or query.is_nested:
        return None
    if not (query.is_cuda or query.is_cpu or query.is_meta):
        return f"anyhead has no kernel for {query.device.type}"
    if forward_ad._current_level >= 0:
        return "anyhead has no forward mode"
    if query.ndim and value.ndim and max(query.shape[-1], value.shape[-1]) > MAX_HEAD_DIM:
        return f"anyhead's head sizes end at {MAX_HEAD_DIM}"
    if query.dtype is torch.float64 and query.is_cuda:
        return "anyhead has float64 only on a CPU"
    return _unusable.get(query.device) if _unusable else None


def reason_of(refusal: Exception, query: Any) -> str:
    if torch.compiler.is_dynamo_compiling():
        return "anyhead refuses this call"
    reason = str(refusal).partition("; ")[0]  # the fix is for those who call anyhead
    if isinstance(refusal, (ImportError, CompilerError)):
        _unusable[query.device] = reason
    return reason


def handed_back(reason: str, query: Any, key: Any) -> None:
    """The tensors have their heads before their tokens."""
    warn_once(reason)
    if not torch.compiler.is_compiling() and listening.listener:
        listening.tell_of_shapes(query, key, f"PyTorch: {reason}")
    elif torch.compiler.is_compiling():
        _tell_as_it_compiles(reason)


def warn_once(reason: str) -> None:
    if (kind := re.sub(r"\d+", "", reason)) not in _warned_of:
        _warned_of.add(kind)
        warnings.warn(f"PyTorch computes this attention: {reason}", RuntimeWarning, stacklevel=4)


def _tell_as_it_compiles(reason: str) -> None:
    if listening.listener:
        listening.listener(("compiled", f"PyTorch: {reason}", 0, 0, 0))


# torch.compile runs such a function as it traces, and keeps only its result.
for _function in (warn_once, _tell_as_it_compiles):
    _function._dynamo_marked_constant = True  # type: ignore[attr-defined]
