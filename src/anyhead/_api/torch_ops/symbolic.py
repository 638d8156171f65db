"""`torch.fx.symbolic_trace` knows no shapes, so it records a public function as one call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch.fx import Proxy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.node import map_aggregate

Function = TypeVar("Function", bound=Callable[..., Any])


def fx_leaf(function: Function) -> Function:
    @wraps(function)
    def leaf(*arguments: Any, **options: Any) -> Any:
        if is_fx_symbolic_tracing() and (proxies := _proxies_in((arguments, options))):
            return proxies[0].tracer.create_proxy("call_function", leaf, arguments, options)
        return function(*arguments, **options)

    # torch.compile keeps its graphs by code object, and only a few for each.
    own = cast(Function, leaf)
    own.__code__ = own.__code__.replace(co_name=function.__name__)
    return own


class Container:
    """A graph builds it anew from its attributes, which are the arguments of its class."""

    def __fx_create_arg__(self, tracer: Any) -> Any:
        return tracer.create_node("call_function", type(self), (), tracer.create_arg(vars(self)))


def is_symbolic(*values: Any) -> bool:
    """Such values are checked when the graph runs."""
    return is_fx_symbolic_tracing() and bool(_proxies_in(values))


def _proxies_in(values: Any) -> list[Proxy]:
    found: list[Proxy] = []

    def look(value: Any) -> None:
        if isinstance(value, Container):
            found.extend(_proxies_in(vars(value)))
        elif isinstance(value, Proxy):
            found.append(value)

    map_aggregate(values, look)
    return found
