"""Every private name of Triton that anyhead uses, and all that differs between its releases.

Gluon is imported only on request, since the portable kernels must run where a release has broken it.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from anyhead._spec.target import Gpu, Nvidia

JitFunction = Any  # these four are Triton's own types, which it does not annotate
SourceType = Any
Binary = Any
TmaEncoding = Any

INTERPRETED: bool = triton.knobs.runtime.interpret
TRITON_SOURCE: SourceType = ASTSource


class Loaded(NamedTuple):
    """A binary on a device."""

    binary: Binary  # Triton unloads the code when this is collected
    tma_encodings: list[TmaEncoding]
    spills: bool


class Entry(NamedTuple):
    """The C function that launches a binary. It takes `leading`, and then the kernel's flat arguments."""

    function: Callable[..., None]
    leading: list[object]
    stream_place: int  # among those
    takes_a_tuple: bool  # of the kernel's arguments


class _HeldType(tl.core.base_type):
    def __init__(self, held: "HeldFunction") -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HeldType) and self.mangle() == other.mangle()

    def __hash__(self) -> int:
        return hash(self.mangle())

    def mangle(self) -> str:
        return repr(self._held)

    def _flatten_ir_types(self, builder: object, types: object) -> None: ...

    def _unflatten_ir(self, handles: object, cursor: int) -> tuple["HeldFunction", int]:
        return self._held, cursor


class HeldFunction(tl.core.base_value):
    """A device function as a member of a kernel's tuple. Triton would try to make a tensor of a bare one.

    It is a value with no registers, since Triton 3.6 can turn a constant two tuples deep into None.
    """

    def __init__(self, function: JitFunction, made_by: tuple[object, ...]) -> None:
        self.function = tl.constexpr(function)  # or Triton would call it as a method
        self._made_by, self.type = made_by, _HeldType(self)

    @property
    def cache_key(self) -> str:
        return str(self.function.value.cache_key)

    def __repr__(self) -> str:
        return str(self.function.value.__name__)

    def __reduce__(self) -> tuple[object, ...]:
        return self._made_by

    def _flatten_ir(self, handles: object) -> None: ...

    def _set_name(self, builder: object, name: str) -> None: ...


def gluon_source() -> SourceType:
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def renamed_in_gluon(gl: Any, tma: Any) -> tuple[JitFunction, JitFunction, JitFunction]:
    """The CTA barrier, the TMA load and the reinterpretation of shared memory, under this release's names."""
    buffer = gl.shared_memory_descriptor
    return (
        getattr(gl, "barrier", None) or gl.thread_barrier,
        getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        getattr(buffer, "reinterpret", None) or buffer._reinterpret,
    )


def cp_async_of(module: Any) -> JitFunction:
    return getattr(module, "async_load", None) or module.async_copy_global_to_shared


def parameters(kernel: JitFunction) -> dict[str, bool]:
    """Each parameter's name, and whether it is a constexpr."""
    return {parameter.name: parameter.is_constexpr for parameter in kernel.params}


def qualified_name(value: object) -> str | None:
    """Where a kernel or a device function is defined. None for any other value."""
    return f"{value.fn.__module__}:{value.__name__}" if isinstance(value, triton.JITFunction) else None


@tl.core.builtin
def compiles_for_nvidia(_semantic: Any = None) -> Any:
    """Not for the interpreter. Triton's own test asks the driver, which knows only the card at hand."""
    return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


def _with_functions(value: Any, _semantic: Any = None) -> Any:
    """A kernel gets each `HeldFunction` as a constant. This makes values of those in an argument."""
    if isinstance(value, tl.tuple) and not INTERPRETED:
        members = [_with_functions(member) for member in value]
        return tl.tuple(members, tl.tuple_type([member.type for member in members], value.type.fields))
    return value.value if isinstance(value, tl.constexpr) and isinstance(value.value, HeldFunction) else value


with_functions = _with_functions if INTERPRETED else tl.core.builtin(_with_functions)


def type_name(value: object) -> str:
    return str(mangle_type(value))


def hash_callees_first(function: object) -> None:
    """A function's key in the disk cache depends on which of its callees were hashed before it.

    Without a fixed order, a process that meets the kernels in another order would compile them all again.
    """
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for node in ast.walk(function.parse()):
            if isinstance(node, ast.Name) and node.id != function.__name__:
                hash_callees_first(function.fn.__globals__.get(node.id))
        hash(function)


def compiled(source: object, target: Gpu, options: dict[str, Any]) -> Binary:
    if isinstance(target, Nvidia):
        return triton.compile(source, target=GPUTarget("cuda", target.capability, 32), options=options)
    return triton.compile(source, target=GPUTarget("hip", target.name, target.wave_size), options=options)


def shared_bytes(binary: Binary) -> int:
    return int(binary.metadata.shared)


def set_shared_bytes(binary: Binary, count: int) -> None:
    binary.metadata = binary.metadata._replace(shared=count)
    binary.packed_metadata = make_backend(binary.metadata.target).pack_metadata(binary.metadata)


def build_launcher(signature: dict[int, str]) -> None:
    """Puts the launcher's C build into the disk cache. `loaded` reports any failure of that build."""
    triton.runtime.driver.active.launcher_cls(SimpleNamespace(signature=signature, constants={}), None)


def loaded(binary: Binary, signature: dict[int, str]) -> Loaded:
    """Loads it on the current device.

    Given the flat signature that the GPU sees, Triton's launcher unpacks no tuples and encodes no
    descriptors, which would be most of its time.
    """
    binary.src = SimpleNamespace(signature=signature, constants={})
    encodings = getattr(binary.metadata, "tensordesc_meta", None) or []
    if encodings:
        binary.metadata = binary.metadata._replace(tensordesc_meta=None)
    binary._init_handles()
    return Loaded(binary, encodings, bool(binary.n_spills))


def entry_of(binary: Binary, programs: int) -> Entry:
    """Triton's Python wrapper takes as long as the function. It shows here once what it would pass."""
    wrapper, stream, passed = copy(binary.run), object(), list[object]()
    wrapper.launch = lambda *arguments: passed.extend(arguments)
    wrapper(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, 0)
    return Entry(binary.run.launch, passed[:-1], passed.index(stream), passed[-1] == (0,))


def tensor_map(descriptor: object, encoding: TmaEncoding) -> object:
    """A TMA descriptor as the GPU takes it."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)
    return make_tensordesc_arg(descriptor, encoding, *unused)[0]


def with_block_shape(encoding: TmaEncoding, sizes: tuple[int, ...]) -> TmaEncoding:
    """A size of 0 stays as it is."""
    return encoding | {
        "block_size": [new or old for new, old in zip(sizes, encoding["block_size"], strict=True)]
    }


def interpreted_int64(value: int) -> object:
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(np.array([value], dtype=np.int64), tl.int64), tl.int64)


@contextmanager
def changing_ptx(change: Callable[[str], str], applies: Callable[[], bool]) -> Iterator[None]:
    """Triton has one hook for the whole process. `applies` is asked as each compilation begins."""
    earlier = triton.knobs.runtime.add_stages_inspection_hook

    def hook(*arguments: Any) -> object:
        """With no arguments, Triton asks for an addition to its cache's key, and for the hash of that."""
        if arguments and applies():
            usual = arguments[1]["ptx"]
            arguments[1]["ptx"] = lambda *given: change(usual(*given))
        return earlier(*arguments) if earlier else ("", "")

    triton.knobs.runtime.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        triton.knobs.runtime.add_stages_inspection_hook = earlier


def relabelling_source(capability: int, old: str, new: str, any_dot_size: bool = False) -> SourceType:
    """A source that Triton lays out for `capability`, and whose text then has `new` in place of `old`.

    Code is generated from that text, as for a Gluon kernel.
    """

    class Relabelled(gluon_source()):  # type: ignore[misc]
        made_by = relabelling_source, (capability, old, new, any_dot_size)

        def hash(self) -> str:
            return f"{capability}-{old}-{new}-{super().hash()}"

        def make_ir(self, target: Any, options: Any, codegen_fns: Any, module_map: Any, context: Any) -> Any:
            if any_dot_size:
                codegen_fns = codegen_fns | {"min_dot_size": lambda *types: (1, 1, 1)}
            backend = make_backend(GPUTarget("cuda", capability, 32))
            settings = {"num_warps": options.num_warps, "num_stages": 1, "enable_fp_fusion": True}
            stages: dict[str, Callable[..., object]] = {}
            backend.add_stages(stages, backend.parse_options(settings), Language.TRITON)
            module = ASTSource.make_ir(self, target, options, codegen_fns, module_map, context)
            text = str(stages["ttgir"](stages["ttir"](module, {}), {})).replace(old, new)
            with TemporaryDirectory() as folder:
                file = Path(folder, "relabelled.mlir")
                file.write_text(text.replace(f'"cuda:{capability}"', f'"cuda:{target.arch}"'), "utf-8")
                module = ir.parse_mlir_module(str(file), context)
            module.context = context
            return module

    return Relabelled
