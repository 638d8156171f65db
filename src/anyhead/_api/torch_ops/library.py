"""Defines torch ops. A tracer sees only the op; an eager call does without it, which is quicker."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyhead._api.torch_ops import autograd

LIBRARY = torch.library.Library("anyhead", "DEF")
_keys_of = torch._C._dispatch_keys


def torch_op(
    schema: str,
    function: Callable[..., Any],
    shapes: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """`shapes` gives the results without data. The checks are left to `function`, so that they add no guards.

    Exported programs hold the schema: it may only gain arguments, at its end and with defaults.
    """
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyhead::{name}", shapes, lib=LIBRARY)
    op = getattr(torch.ops.anyhead, name).default
    kernel = autograd.recording(op, backward, save) if backward else autograd.refusing(op)
    LIBRARY.impl(name, kernel, "Autograd", with_keyset=True)
    return op


def is_traced(tensor: Any) -> bool:
    """Whether something records or transforms this call, so that it must go through an op."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not Tensor and isinstance(tensor, Tensor) and is_stand_in(tensor))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def needs_dispatch(q: Tensor, *gradients: Tensor | None) -> bool:
    """Autograd may also hand over a gradient that is batched, negated or made of zeros with no memory."""
    return is_traced(q) or any(x is not None and _keys_of(x) != _keys_of(q) for x in gradients)


def is_traced_size(value: Tensor) -> bool:
    """Under `torch.jit.trace`, an int that comes from a shape is a tensor."""
    return value.ndim == 0 and torch.jit.is_tracing()


def is_stand_in(tensor: Tensor) -> bool:
    return not tensor.is_nested and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
