"""Compiles Triton and Gluon kernels.

Triton's own launcher compiles a new kernel whenever an integer becomes 1 or a multiple of 16.
Here the types of the arguments alone choose the binary, so the variants can be counted, and compiled
for any target without its card.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from anyhead._runtime import compat
from anyhead._runtime.releases import blamed_on_triton, check_target
from anyhead._spec.chunks import padded
from anyhead._spec.target import Gpu

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


# Triton's options, and four of ours: the "source" class; a context "within" which it compiles; "own_shared"
# bytes that the kernel lays out by itself, after Triton's; and the "least_shared" bytes that it reserves.
CompileOptions = tuple[tuple[str, Any], ...]


Signature = str | tuple["Signature", ...]  # an argument's type, as Triton spells it


class Typed(NamedTuple):
    name: str
    multiple: int = 1


class Stride(int):
    """A 64-bit argument."""


NUMBER_TYPES: dict[type, Typed] = {int: Typed("i32"), float: Typed("fp32"), Stride: Typed("i64")}


@cache
def stride_type(multiple: int) -> type[Stride]:
    """The type of strides that the compiler may take for multiples of this."""
    kind = type(f"Stride{multiple}", (Stride,), {})
    NUMBER_TYPES[kind] = Typed("i64", multiple)
    return kind


class Variant(NamedTuple):
    """All that decides a kernel's binary."""

    kernel: compat.JitFunction
    arguments: tuple[object, ...]  # a Typed, a tuple of them, or a constant
    options: CompileOptions

    def signature(self) -> dict[str, Signature]:
        pairs = zip(compat.parameters(self.kernel).items(), self.arguments, strict=True)
        return {name: "constexpr" if is_constexpr else _signature_of(x) for (name, is_constexpr), x in pairs}


class Launch(NamedTuple):
    kernel: compat.JitFunction
    programs: int
    arguments: tuple[object, ...]
    options: CompileOptions = ()
    scratch: tuple[torch.Tensor, ...] = ()  # memory that a call's launches fill for one another
    cleared: tuple[torch.Tensor, ...] = ()  # likewise, but it begins as zeros

    def variant(self) -> Variant:
        for function in (self.kernel, *self.arguments):
            compat.hash_callees_first(function)
        pairs = zip(compat.parameters(self.kernel).values(), self.arguments, strict=True)
        types = tuple(value if is_constexpr else _type_of(value) for is_constexpr, value in pairs)
        return Variant(self.kernel, types, self.options)


def pdl_options(pdl: bool) -> CompileOptions:
    """For a kernel that uses `common.pdl`. AMD's compiler refuses the option, even if it is off."""
    return (("launch_pdl", True),) if pdl else ()


def compile_variant(variant: Variant, target: Gpu) -> compat.Binary:
    check_target(target, triton.__version__)
    kernel = variant.kernel
    attributes = {}
    constants: dict[tuple[int, ...], object] = {}
    pairs = zip(compat.parameters(kernel).values(), variant.arguments, strict=True)
    for index, (is_constexpr, argument) in enumerate(pairs):
        if is_constexpr:
            constants[index,] = argument
            continue
        for path, leaf in _leaves(argument, (index,)):
            if not isinstance(leaf, Typed):
                constants[path] = leaf
            elif leaf.multiple > 1:
                attributes[path] = [["tt.divisibility", leaf.multiple]]
    options = {"enable_fp_fusion": True, **dict(variant.options)}
    source_type = options.pop("source", compat.TRITON_SOURCE)
    own_shared, least_shared = options.pop("own_shared", 0), options.pop("least_shared", 0)
    within = options.pop("within", nullcontext)
    with blamed_on_triton(f"to compile {kernel.__name__} for {target.name}"), within():
        source = source_type(kernel, variant.signature(), constants, attributes)
        binary = compat.compiled(source, target, options)
    if own_shared or least_shared:
        compat.set_shared_bytes(
            binary, padded(max(compat.shared_bytes(binary) + own_shared, least_shared), 128)
        )
    return binary


def _type_of(value: object) -> object:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [NUMBER_TYPES.get(type(x)) or _type_of(x) for x in value])
    if isinstance(value, torch.Tensor):  # alignment is worth a variant only for bulk data
        return Typed(_POINTER_TYPES[value.dtype], 16 if value.ndim > 3 and value.data_ptr() % 16 == 0 else 1)
    if value is None or isinstance(value, compat.HeldFunction):
        return value
    return NUMBER_TYPES.get(type(value)) or Typed(compat.type_name(value))


def _signature_of(argument: Any) -> Signature:
    if isinstance(argument, Typed):
        return argument.name
    if not isinstance(argument, tuple):
        return "constexpr"
    return tuple.__new__(type(argument), map(_signature_of, argument))


def _leaves(argument: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], object]]:
    if isinstance(argument, Typed) or not isinstance(argument, tuple):
        yield path, argument
    else:
        for index, member in enumerate(argument):
            yield from _leaves(member, (*path, index))
