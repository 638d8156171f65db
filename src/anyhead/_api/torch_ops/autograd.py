"""The ops' kernels for autograd. A traced program reaches these, and none of the checks before the op.

The kernel of `torch.library.register_autograd` fails under `torch.func.grad`, and drops tangents silently.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction

from anyhead._api import checks


def refusing(op: Any) -> Callable[..., Any]:
    names = _argument_names(op)

    def kernel(keys: Any, *arguments: Any) -> Any:
        checks.no_gradient(**dict(zip(names, arguments, strict=False)))
        return _below_autograd(op, keys, arguments)

    return kernel


def recording(
    op: Any, backward: Callable[..., tuple[Any, ...]], save: Callable[..., None] | None
) -> Callable[..., Any]:
    """`backward` takes the context, whether each argument needs a gradient, and the results' gradients."""

    class Passes:
        @staticmethod
        def forward(ctx: Any, keys: Any, records: bool, *arguments: Any) -> Any:
            # A Function turns both modes off, which would hide the op from the transforms further out.
            with torch.set_grad_enabled(records), forward_ad._set_fwd_grad_enabled(True):
                results = _below_autograd(op, keys, arguments)
            ctx.set_materialize_grads(False)
            if save is not None:
                save(ctx, arguments, results)
            return results

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            return None, None, *backward(ctx, ctx.needs_input_grad[2:], *gradients)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> None:
            pairs = zip(_argument_names(op), tangents[2:], strict=False)
            raise checks.tangent_error(next(name for name, tangent in pairs if tangent is not None))

    usual: Any = type(op._opname, (Passes, Function), {})
    in_a_transform: Any = type(op._opname, (Passes, _SingleLevelFunction), {})

    def kernel(keys: Any, *arguments: Any) -> Any:
        records = torch.is_grad_enabled()
        if forward_ad._current_level < 0 and not (records and torch._C._any_requires_grad(*arguments)):
            return _below_autograd(op, keys, arguments)
        if not torch._C._are_functorch_transforms_active():
            return usual.apply(keys, records, *arguments)
        # The dispatcher comes here once for each transform; a usual Function would walk them all again.
        with enable_single_level_autograd_function():
            return in_a_transform.apply(keys, records, *arguments)

    return kernel


def _below_autograd(op: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]
