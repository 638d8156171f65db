"""An adapter's refusals name its own arguments, and not those that it passes them on as."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def with_names(
    names: dict[str, str], function: Callable[..., Result], *arguments: Any, **options: Any
) -> Result:
    """A refusal begins with the argument's name."""
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError, NotImplementedError) as refusal:
        refusal.args = (re.sub(r"^\w+", lambda name: names.get(name[0], name[0]), str(refusal)),)
        raise
