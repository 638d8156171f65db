"""What the override puts in the place of PyTorch's function: anyhead's, or else PyTorch's after all."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from anyhead._adapters.sdpa import function
from anyhead._api.dispatch.modes import in_mode, untraced_mode
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.entry import autocast
from anyhead._api.handing_back import REFUSALS, handed_back, reason_of, why_not
from anyhead._api.torch_ops.library import LIBRARY, is_traced
from anyhead._api.torch_ops.symbolic import fx_leaf

PYTORCHS = torch._C._nn.scaled_dot_product_attention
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
    if traced := is_traced(query):
        if torch.compiler.is_dynamo_compiling():
            return _served(*arguments)
        if _exports_to_onnx():  # the exporter knows the operator, whose kernel then hands the call back
            return PYTORCHS(*arguments[:6], scale=scale, enable_gqa=enable_gqa)
    if has_torch_function(operands := arguments[:3]) and not function.is_causal_bias(attn_mask):
        keywords = {"scale": scale, "enable_gqa": enable_gqa}
        return handle_torch_function(scaled_dot_product_attention, operands, *arguments[:6], **keywords)
    return _served(*arguments) if traced else _replayed(arguments)


def as_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: Any = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Of PyTorch's operator."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return _served(*arguments) if is_traced(query) else _replayed(arguments)


def _replayed(arguments: tuple[Any, ...]) -> Tensor:
    """A replay would keep the value of a number that comes as a tensor."""
    dropout_p, _, scale, _ = arguments[4:]
    if isinstance(dropout_p, Tensor) or isinstance(scale, Tensor) or _asks_for_math():
        return _served(*arguments)
    return replayed_untraced(_served, arguments)


def _served(*arguments: Any) -> Tensor:
    query, key, value = arguments[:3]
    if not (reason := _wish_for_pytorch() or why_not(query, key, value)):
        try:
            if torch.compiler.is_compiling():
                return function.scaled_dot_product_attention(*arguments)
            return _as_pytorch_gives_it(_eagerly(arguments), *arguments)
        except REFUSALS as refusal:
            reason = reason_of(refusal, query)
    # If PyTorch refuses the call too, the program gets the error that it knows.
    result = (_pytorchs_op if torch.compiler.is_dynamo_compiling() else _pytorchs)(*arguments)
    handed_back(reason, query, key)
    return result


def _eagerly(arguments: tuple[Any, ...]) -> Tensor:
    if not torch.is_grad_enabled():
        return function.scaled_dot_product_attention(*arguments)
    with in_mode(untraced_mode()._replace(differentiates_twice=True)):
        return function.scaled_dot_product_attention(*arguments)


def _as_pytorch_gives_it(out: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """Where PyTorch has no fused kernel, its result is contiguous, and a program may change it in place."""
    if type(out) is not Tensor or torch.jit.is_tracing():  # a trace must not depend on the grad mode
        return out
    if not out.requires_grad and out.is_contiguous():
        return out
    mask, dropout_p, _, _, enable_gqa = options
    is_plain = query.ndim == 4 and query.shape[0::3] == value.shape[0::3] and not (dropout_p and query.is_cpu)
    if query.shape[-3:-2] != key.shape[-3:-2]:
        is_plain &= enable_gqa and (query.is_cpu or (mask is None and query.itemsize == 2))
    if mask is not None and mask.requires_grad:
        is_plain &= query.is_cuda
    if is_plain or (query.is_cuda and query.ndim == 4 and query.shape[:2] == value.shape[:2]):
        return out
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()


def _exports_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _asks_for_math() -> bool:
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def _wish_for_pytorch() -> str | None:
    if _asks_for_math():
        return "sdpa_kernel asks for MATH alone"
    return "ONNX has no operator of anyhead's" if _exports_to_onnx() else None


_wish_for_pytorch._dynamo_marked_constant = True  # type: ignore[attr-defined]  # its decorator is slow to load


def _pytorchs(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Tensor:
    """The override also holds the operator for dense tensors, so those go to its composite kernel."""
    dropout_p, is_causal, scale, enable_gqa = options
    if function.is_causal_bias(mask):
        mask = mask._materialize(query.device)
    keywords = {"scale": scale, "enable_gqa": enable_gqa}
    if not (isinstance(query, Tensor) and query.device.type in ("cpu", "cuda")) or query.is_nested:
        return PYTORCHS(query, key, value, mask, dropout_p, is_causal, **keywords)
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
