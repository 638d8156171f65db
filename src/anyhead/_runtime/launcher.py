"""Runs compiled kernels. Their arguments are flattened once, with the addresses left open."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
from torch import _C, Tensor

from anyhead._runtime import compat
from anyhead._runtime.compiler import NUMBER_TYPES, Launch, Signature, Variant, compile_variant
from anyhead._runtime.notice import compiling
from anyhead._runtime.parallel import compile_all
from anyhead._runtime.releases import CompilerError
from anyhead._spec.chunks import padded
from anyhead._spec.target import Gpu, target_of

_SCRATCH_ALIGNMENT = 512
_LOADED: dict[tuple[Variant, torch.device], compat.Loaded] = {}


class Step(NamedTuple):
    """A launch, with each place among its values that takes an address, and the index of that address."""

    entry: compat.Entry
    values: list[object]  # its leading arguments, and then the kernel's
    pointers: list[tuple[int, int]]
    descriptors: list[tuple[int, int, Callable[[int], object]]]  # with what encodes the address


class Replay(NamedTuple):
    """A call's launches, for other tensors that are laid out alike."""

    steps: list[Step]
    device: torch.device
    scratch_starts: list[int]
    scratch_bytes: int
    cleared_bytes: int  # the first of those

    def __call__(self, addresses: list[int]) -> None:
        steps, device, starts, scratch_bytes, cleared_bytes = self
        if _C._cuda_getDevice() != device.index:
            with torch.cuda.device(device):
                return self(addresses)
        stream = _C._cuda_getCurrentRawStream(device.index)
        if cleared_bytes:
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            scratch[:cleared_bytes].zero_()
            _launch(steps, addresses + [scratch.data_ptr() + start for start in starts], stream)
        elif scratch_bytes:  # a tensor would cost the host several times as much
            base = _C._cuda_cudaCachingAllocator_raw_alloc(scratch_bytes, stream)
            try:
                _launch(steps, addresses + [base + start for start in starts], stream)
            finally:
                _C._cuda_cudaCachingAllocator_raw_delete(base)
        else:
            _launch(steps, addresses, stream)


def run(
    launches: list[Launch], device: torch.device, addresses: Sequence[int] = (), subject: str = ""
) -> Replay | None:
    """Gives a replay if the launches touch nothing but these addresses and their own scratch space."""
    if compat.INTERPRETED:
        from anyhead._runtime import interpreter

        interpreter.run(launches)
        return None
    known = [*addresses]
    steps = [_step(launch, device, known, subject) for launch in launches]
    Replay(steps, device, [], 0, 0)(known)
    cleared = [tensor for launch in launches for tensor in launch.cleared]
    scratch = cleared + [tensor for launch in launches for tensor in launch.scratch]
    edges = [0, *accumulate(padded(tensor.nbytes, _SCRATCH_ALIGNMENT) for tensor in scratch)]
    starts = []
    for address in known[len(addresses) :]:
        offsets = ((address - x.data_ptr(), x.nbytes, edge) for x, edge in zip(scratch, edges, strict=False))
        if (start := next((edge + at for at, size, edge in offsets if 0 <= at < size), None)) is None:
            return None
        starts.append(start)
    return Replay(steps, device, starts, edges[-1], edges[len(cleared)])


def load_all(variants: list[Variant], device: torch.device) -> None:
    """Compiles them side by side. One that fails is left to the call that needs it."""
    target = target_of(device)
    assert isinstance(target, Gpu)
    missing = [variant for variant in variants if (variant, device) not in _LOADED]
    with compiling(f"{len(missing)} kernels"), ThreadPoolExecutor() as meanwhile:
        for types in {tuple(flat_signature(variant.signature()).values()) for variant in missing}:
            meanwhile.submit(compat.build_launcher, dict(enumerate(types)))
        compile_all(missing, target)
    for variant in missing:
        with suppress(CompilerError):
            _loaded(variant, device)


def spills(launches: list[Launch], device: torch.device) -> bool:
    """Whether any of these kernels keeps registers in memory."""
    return any(_loaded(launch.variant(), device).spills for launch in launches)


def _launch(steps: list[Step], addresses: list[int], stream: int) -> None:
    for (run, leading, stream_place, takes_a_tuple), template, pointers, descriptors in steps:
        values = template.copy()  # another thread may be replaying the same step
        values[stream_place] = stream
        for place, index in pointers:
            values[place] = addresses[index]
        for place, index, encode in descriptors:
            values[place] = encode(addresses[index])
        if takes_a_tuple:
            values[len(leading) :] = [tuple(values[len(leading) :])]
        run(*values)


def _step(launch: Launch, device: torch.device, known: list[int], subject: str) -> Step:
    """An address that is not known yet joins `known`."""

    def index_of(tensor: Tensor) -> int:
        if (address := tensor.data_ptr()) not in known:
            known.append(address)
        return known.index(address)

    loaded = _loaded(launch.variant(), device, subject)
    entry = compat.entry_of(loaded.binary, launch.programs)
    step = Step(entry, entry.leading.copy(), [], [])
    pairs = zip(compat.parameters(launch.kernel).values(), launch.arguments, strict=True)
    for value in _flattened([value for is_constexpr, value in pairs if not is_constexpr]):
        if type(value) in NUMBER_TYPES:
            step.values.append(value)
        elif isinstance(value, Tensor):
            if value.data_ptr():
                step.pointers.append((len(step.values), index_of(value)))
            step.values.append(0)
        elif value is not None and not isinstance(value, compat.HeldFunction):
            from anyhead._runtime.tma import encoder  # it needs Gluon

            encode = encoder(value, loaded.tma_encodings[len(step.descriptors)])
            step.descriptors.append((len(step.values), index_of(value.base.tensor), encode))
            step.values.extend((None, *value.shape, *value.strides))
    return step


def _loaded(variant: Variant, device: torch.device, subject: str = "") -> compat.Loaded:
    if loaded := _LOADED.get(key := (variant, device)):
        return loaded
    with compiling(variant.kernel.__name__ + subject):
        return _LOADED.setdefault(key, _load(variant, device))


def _load(variant: Variant, device: torch.device) -> compat.Loaded:
    target = target_of(device)
    assert isinstance(target, Gpu)
    signature = flat_signature(variant.signature())
    with ThreadPoolExecutor() as meanwhile:
        meanwhile.submit(compat.build_launcher, signature)
        binary = compile_variant(variant, target)
    if (needed := compat.shared_bytes(binary)) > target.shared_bytes:
        raise CompilerError(
            f"Triton {triton.__version__} needs {needed} bytes of shared memory "
            f"for {variant.kernel.__name__}, and {target.name} has {target.shared_bytes}"
        )
    with torch.cuda.device(device):
        return compat.loaded(binary, signature)


def flat_signature(signature: dict[str, Signature]) -> dict[int, str]:
    """All pointers are alike, so that kernels share launchers, which Triton 3.6 compiles from C."""
    types = []
    for name in _flattened(signature.values()):
        if name.startswith("tensordesc"):
            rank = name[: name.index("]")].count(",") + 1
            types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
        elif name != "constexpr":
            types.append("*i8" if name.startswith("*") else name)
    return dict(enumerate(types))


def _flattened(values: Iterable[object]) -> list[Any]:
    flat = []
    for value in values:
        if isinstance(value, tuple):
            flat += _flattened(value)
        else:
            flat.append(value)
    return flat
