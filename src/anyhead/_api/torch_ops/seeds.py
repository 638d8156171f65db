"""Keeps a compiled backward pass on the dropout seed of its forward pass.

To save memory, the compiler repeats forward operations in the backward pass, even random ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from anyhead._api.torch_ops.library import LIBRARY
from anyhead._spec.dropout import draw_seed

_RANDOM = torch.Tag.nondeterministic_seeded


def pin_seed(op: Any, place: int) -> None:
    """If a graph is being traced, its last call of `op` has the seed as argument `place`."""
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    if (mode := get_proxy_mode()) is None:
        return
    graph = mode.tracer.graph
    call = next((node for node in reversed(graph.nodes) if node.target is op), None)
    if (draw := call and _draw_behind(call.args[place])) is None:
        return
    # torch.autograd.graph.region_activation_memory_budget takes the place of the global budget.
    region = draw.meta.get("custom", {})
    if region.get("_region_activation_memory_budget", config.activation_memory_budget) > 0:
        draw.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return
    # A budget of 0 saves nothing, but restores the generator's state for a draw that is marked for repeating.
    # Inductor would swap randint for operations without the mark, and would merge two draws that look alike.
    draw.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    if draw.target is not _draw:
        draw.args, draw.kwargs = (draw.args[-1], len(graph.nodes)), {"device": draw.meta["val"].device}
        draw.target = _draw


def _draw_behind(seed: Any) -> Node | None:
    while isinstance(seed, Node) and _RANDOM not in getattr(seed.target, "tags", ()):
        seed = next(iter(seed.all_input_nodes), None)
    return seed


def _drawn(size: Sequence[int], site: int, *, device: torch.device) -> Tensor:
    return draw_seed(device, size)


LIBRARY.define("dropout_seed(SymInt[] size, int site, *, Device device) -> Tensor", tags=(_RANDOM,))
LIBRARY.impl("dropout_seed", _drawn, "CompositeExplicitAutograd")
torch.library.register_fake("anyhead::dropout_seed", _drawn, lib=LIBRARY)
_draw = torch.ops.anyhead.dropout_seed.default
