"""PyTorch's `context_parallel`, whose module is slow to import. Whoever is within it has done so."""

import sys
from typing import Any

import torch

_MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"


def balances_load() -> bool:
    """Whether each rank holds a piece from either end of the sequence, which a DTensor does not show."""
    module = sys.modules.get(_MODULE)
    if module is None or not module._cp_options.enable_load_balance:
        return False
    handlers = module.DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers


def put_within_wrapper(wrapper: Any, function: Any) -> Any:
    """If `wrapper` is context_parallel's, it calls `function` from now on, and leaves it behind at its end.

    Returns the function that it had, or None.
    """
    wrapped = getattr(sys.modules.get(_MODULE), "_replaced_functions", {})
    if wrapper not in wrapped:
        return None
    name, before = wrapped[wrapper]
    (cell,) = (cell for cell in wrapper.__closure__ if cell.cell_contents is before)
    cell.cell_contents, wrapped[wrapper] = function, (name, function)
    return before
