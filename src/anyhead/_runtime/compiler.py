"""Compiles Triton and Gluon kernels.

Triton's own launcher compiles a new kernel whenever an integer becomes 1 or a multiple of 16.
Here the types of the arguments alone choose the binary, so the variants can be counted, and compiled
for any target without its card.
"""

import ast
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from anyhead._runtime.releases import blamed_on_triton, check_target
from anyhead._spec.chunks import padded
from anyhead._spec.target import Gpu, Nvidia

INTERPRETED: bool = triton.knobs.runtime.interpret

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


# Triton's; a "source" class in place of its ASTSource; a context "within" which it compiles; and the
# "own_shared" bytes that the kernel lays out by itself, after those that Triton does.
Options = tuple[tuple[str, Any], ...]


class Typed(NamedTuple):
    name: str
    multiple: int = 1


class Stride(int):
    """A 64-bit argument."""


NUMBER_TYPES: dict[type, Typed] = {int: Typed("i32"), float: Typed("fp32"), Stride: Typed("i64")}


@cache
def stride_type(multiple: int) -> type[Stride]:
    """Of strides that the compiler knows to be multiples of this."""
    kind = type(f"Stride{multiple}", (Stride,), {})
    NUMBER_TYPES[kind] = Typed("i64", multiple)
    return kind


class Variant(NamedTuple):
    """All that decides a kernel's binary."""

    kernel: Any
    arguments: tuple[Any, ...]  # a Typed, a tuple of them, or a constant
    options: Options

    def signature(self) -> dict[str, Any]:
        pairs = zip(self.kernel.params, self.arguments, strict=True)
        return {param.name: "constexpr" if param.is_constexpr else _signature_of(x) for param, x in pairs}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: Options = ()
    scratch: tuple[torch.Tensor, ...] = ()  # memory that a call's launches fill for one another

    def variant(self) -> Variant:
        for function in (self.kernel, *self.arguments):
            _hash_callees_first(function)
        pairs = zip(self.kernel.params, self.arguments, strict=True)
        types = tuple(value if param.is_constexpr else _type_of(value) for param, value in pairs)
        return Variant(self.kernel, types, self.options)


def pdl_options(overlaps: bool) -> Options:
    """For a kernel that uses `parts.overlap`. AMD's compiler refuses the option, even if it is off."""
    return (("launch_pdl", True),) if overlaps else ()


def compile_variant(variant: Variant, target: Gpu) -> Any:
    check_target(target, triton.__version__)
    kernel = variant.kernel
    attributes = {}
    constants: dict[tuple[int, ...], Any] = {}
    for index, (param, argument) in enumerate(zip(kernel.params, variant.arguments, strict=True)):
        if param.is_constexpr:
            constants[index,] = argument
            continue
        for path, leaf in _leaves(argument, (index,)):
            if leaf is None:
                constants[path] = None
            elif leaf.multiple > 1:
                attributes[path] = [["tt.divisibility", leaf.multiple]]
    options = {"enable_fp_fusion": True, **dict(variant.options)}
    source_type = options.pop("source", ASTSource)
    own_shared, least_shared = options.pop("own_shared", 0), options.pop("least_shared", 0)
    within = options.pop("within", nullcontext)
    with blamed_on_triton(f"to compile {kernel.__name__} for {target.name}"), within():
        source = source_type(kernel, variant.signature(), constants, attributes)
        binary = triton.compile(source, target=_triton_target(target), options=options)
    if own_shared or least_shared:
        shared = padded(max(binary.metadata.shared + own_shared, least_shared), 128)
        binary.metadata = binary.metadata._replace(shared=shared)
        binary.packed_metadata = make_backend(binary.metadata.target).pack_metadata(binary.metadata)
    return binary


def _hash_callees_first(function: Any) -> None:
    """A function's key in the disk cache depends on which of its callees were hashed before it.

    Left to chance, a process that meets the kernels in another order would compile them all again.
    """
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for node in ast.walk(function.parse()):
            if isinstance(node, ast.Name) and node.id != function.__name__:
                _hash_callees_first(function.fn.__globals__.get(node.id))
        hash(function)


def _triton_target(target: Gpu) -> GPUTarget:
    if isinstance(target, Nvidia):
        return GPUTarget("cuda", target.capability, 32)
    return GPUTarget("hip", target.name, target.wave_size)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [NUMBER_TYPES.get(type(x)) or _type_of(x) for x in value])
    if isinstance(value, torch.Tensor):  # alignment is worth a variant only for bulk data
        return Typed(_POINTER_TYPES[value.dtype], 16 if value.ndim > 3 and value.data_ptr() % 16 == 0 else 1)
    return None if value is None else NUMBER_TYPES.get(type(value)) or Typed(mangle_type(value))


def _signature_of(argument: Any) -> Any:
    if argument is None or isinstance(argument, Typed):
        return "constexpr" if argument is None else argument.name
    return tuple.__new__(type(argument), map(_signature_of, argument))


def _leaves(argument: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Typed | None]]:
    if argument is None or isinstance(argument, Typed):
        yield path, argument
    else:
        for index, member in enumerate(argument):
            yield from _leaves(member, (*path, index))
