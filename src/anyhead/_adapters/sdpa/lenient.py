"""What the override puts in the place of PyTorch's function: anyhead's, or else PyTorch's after all."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyhead._adapters.sdpa import function
from anyhead._api.dispatch.modes import in_mode, untraced_mode
from anyhead._api.entry import autocast
from anyhead._api.handing_back import REFUSALS, handed_back, reason_of, why_not
from anyhead._api.torch_ops.library import LIBRARY
from anyhead._api.torch_ops.symbolic import fx_leaf

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default


@fx_leaf
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """It must have this name, under which `context_parallel` puts a wrapper round it."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not (reason := "sdpa_kernel asks for MATH alone" if _is_math_alone() else why_not(query, key, value)):
        try:
            if not torch.is_grad_enabled() or torch.compiler.is_compiling():
                return function.scaled_dot_product_attention(*arguments)
            with in_mode(untraced_mode()._replace(differentiates_twice=True)):
                return function.scaled_dot_product_attention(*arguments)
        except REFUSALS as refusal:
            reason = reason_of(refusal, query)
    # If PyTorch refuses the call too, the program gets the error that it knows.
    result = (_pytorchs_op if torch.compiler.is_dynamo_compiling() else _pytorchs)(*arguments)
    handed_back(reason, query, key)
    return result


def _is_math_alone() -> bool:
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


_is_math_alone._dynamo_marked_constant = True  # type: ignore[attr-defined]  # its decorator imports the compiler


def _pytorchs(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Tensor:
    """The override also holds the operator for dense tensors, so those go to its composite kernel."""
    dropout_p, is_causal, scale, enable_gqa = options
    if function.is_causal_bias(mask):
        mask = mask._materialize(query.device)
    keywords = {"scale": scale, "enable_gqa": enable_gqa}
    if not (isinstance(query, Tensor) and query.device.type in ("cpu", "cuda")) or query.is_nested:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, **keywords
        )
    query, key, value, mask = autocast(query, key, value, mask)
    with torch.autocast(query.device.type, enabled=False):
        if forward_ad._current_level < 0:
            kernel = torch._C.DispatchKey.CompositeImplicitAutograd
            return _OPERATOR._op_dk(kernel, query, key, value, mask, dropout_p, is_causal, **keywords)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
        plain = torch.ops.aten._scaled_dot_product_attention_math  # no other has a forward mode
        return plain(query, key, value, mask, dropout_p, is_causal, **keywords)[0]


LIBRARY.define(
    "pytorchs_sdpa(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
    "bool is_causal, float? scale, bool enable_gqa) -> Tensor"
)
LIBRARY.impl("pytorchs_sdpa", _pytorchs, "CompositeImplicitAutograd")
_pytorchs_op = torch.ops.anyhead.pytorchs_sdpa.default
