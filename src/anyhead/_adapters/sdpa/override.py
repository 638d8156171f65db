"""Sends the calls of PyTorch's function to anyhead's."""

import warnings
from contextlib import AbstractContextManager, ExitStack
from threading import RLock
from typing import Any

import torch

from anyhead._adapters.adoption.imports import after_import
from anyhead._adapters.sdpa.context_parallel import put_within_wrapper
from anyhead._adapters.sdpa.lenient import PYTORCHS, as_kernel, scaled_dot_product_attention

_NAME = "scaled_dot_product_attention"
_holders: set["_Override"] = set()
_undo = ExitStack()
_CHANGE = RLock()  # a collection may end another block while this thread holds it


def override_sdpa() -> AbstractContextManager[None]:
    """From this call on, PyTorch's `scaled_dot_product_attention` runs on anyhead, in every thread.

    A call that anyhead cannot serve still goes to PyTorch, with one warning for each reason.
    Used in a `with`, that ends with the block, unless another override still holds.
    """
    return _Override()


class _Override(AbstractContextManager[None]):
    def __init__(self) -> None:
        self.__enter__()

    def __enter__(self) -> None:
        with _CHANGE:
            if not _holders:
                _install()
            _holders.add(self)

    def __exit__(self, *exception: object) -> None:
        with _CHANGE:
            _holders.discard(self)
            if not _holders:
                _undo.close()


def _install() -> None:
    if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
        _give_torchscript_the_operator()
    torch.overrides.get_overridable_functions()  # this list is made once, from the names

    # The name serves most callers quickest, and torch.compile notices when it changes.
    _undo.callback(_name, _name(scaled_dot_product_attention))

    # The operator serves those that took the function earlier. The compiler's cache cannot see that.
    library = torch.library.Library("aten", "IMPL")
    _undo.callback(library._destroy)
    with warnings.catch_warnings(action="ignore"):  # that vmap's own kernel is replaced
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "FuncTorchVmapMode"):
            library.impl(_NAME, as_kernel, key)
    _replace(torch.compiler.config, "cache_key_tag", f"{torch.compiler.config.cache_key_tag}+anyhead")

    after_import("torch.nn.attention.bias", _let_biases_follow)

    # nn.MultiheadAttention's fast path has kernels of its own.
    _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


def _let_biases_follow(module: Any) -> None:
    """A CausalBias knows the function by the name that the override replaces."""
    usual = vars(module.CausalBias)["__torch_function__"].__func__

    def with_bias(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _holders and function is PYTORCHS:
            return scaled_dot_product_attention(*args, **kwargs or {})
        return usual(cls, function, types, args, kwargs)

    module.CausalBias.__torch_function__ = classmethod(with_bias)


def _name(function: Any) -> Any:
    """Returns the function that had the name. `context_parallel`'s wrapper keeps it, round the new one."""
    named = getattr(torch.nn.functional, _NAME)
    if (before := put_within_wrapper(named, function)) is not None:
        return before
    setattr(torch.nn.functional, _NAME, function)
    return named


def _give_torchscript_the_operator() -> None:
    """It cannot compile the function. Its table is filled in from the names, so this comes first."""
    from torch.jit._builtins import _get_builtin_table, _register_builtin

    _register_builtin(scaled_dot_product_attention, f"aten::{_NAME}")
    _undo.callback(_get_builtin_table().pop, id(scaled_dot_product_attention))


def _replace(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
