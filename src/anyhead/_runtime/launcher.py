"""Runs compiled kernels. Their arguments are flattened once, with the addresses left open."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from anyhead._runtime.compiler import INTERPRETED, NUMBER_TYPES, Launch, Variant, compile_variant
from anyhead._runtime.releases import CompilerError
from anyhead._spec.chunks import padded
from anyhead._spec.target import Gpu, target_of

_SCRATCH_ALIGNMENT = 512
_STREAM = 3  # its place among the arguments of Triton's launcher


class Step(NamedTuple):
    """A launch. A slot is a place among its values, and the index of the address that goes there."""

    run: Callable[..., None]
    values: list[Any]  # all the arguments of `run`
    pointers: list[tuple[int, int]]
    descriptors: list[tuple[int, int, Callable[[int], Any]]]  # with what encodes the address


class Replay(NamedTuple):
    """A call's launches, for other tensors that are laid out alike."""

    steps: list[Step]
    device: torch.device
    scratch_starts: list[int]
    scratch_bytes: int

    def __call__(self, addresses: list[int]) -> None:
        if self.scratch_bytes:
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
            base = scratch.data_ptr()
            addresses = addresses + [base + start for start in self.scratch_starts]
        _launch(self.steps, addresses, self.device)


def run(launches: list[Launch], device: torch.device, addresses: Sequence[int] = ()) -> Replay | None:
    """Gives a replay if the launches touch nothing but these addresses and their own scratch space."""
    if INTERPRETED:
        from anyhead._runtime import interpreter

        interpreter.run(launches)
        return None
    scratch = [tensor for launch in launches for tensor in launch.scratch]
    known = [*addresses, *(tensor.data_ptr() for tensor in scratch)]
    expected = len(known)
    steps = [_step(launch, device, known) for launch in launches]
    _launch(steps, known, device)
    starts = [0]
    for tensor in scratch:
        starts.append(starts[-1] + padded(tensor.nbytes, _SCRATCH_ALIGNMENT))
    return Replay(steps, device, starts[:-1], starts[-1]) if len(known) == expected else None


def spills(launches: list[Launch], device: torch.device) -> bool:
    """Whether any of these kernels keeps registers in memory."""
    return any(_loaded(launch.variant(), device)[0].n_spills for launch in launches)


def _launch(steps: list[Step], addresses: list[int], device: torch.device) -> None:
    if torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return _launch(steps, addresses, device)
    stream = triton.runtime.driver.active.get_current_stream(device.index)
    for run, template, pointers, descriptors in steps:
        values = template.copy()  # another thread may be replaying the same step
        values[_STREAM] = stream
        for place, index in pointers:
            values[place] = addresses[index]
        for place, index, encode in descriptors:
            values[place] = encode(addresses[index])
        run(*values)


def _step(launch: Launch, device: torch.device, known: list[int]) -> Step:
    """An address that is not known yet joins `known`."""

    def index_of(tensor: Tensor) -> int:
        if (address := tensor.data_ptr()) not in known:
            known.append(address)
        return known.index(address)

    binary, encodings = _loaded(launch.variant(), device)
    leading = [launch.programs, 1, 1, None, binary.function, binary.packed_metadata, None, None, None]
    step = Step(binary.run, leading, [], [])
    pairs = zip(launch.kernel.params, launch.arguments, strict=True)
    for value in _flattened([value for param, value in pairs if not param.is_constexpr]):
        if type(value) in NUMBER_TYPES:
            step.values.append(value)
        elif isinstance(value, Tensor):
            if value.data_ptr():
                step.pointers.append((len(step.values), index_of(value)))
            step.values.append(0)
        elif value is not None:
            from anyhead._runtime.tma import encoder  # it needs Gluon, which mma does not

            encode = encoder(value, encodings[len(step.descriptors)])
            step.descriptors.append((len(step.values), index_of(value.base.tensor), encode))
            step.values.extend((None, *value.shape, *value.strides))
    return step


@cache
def _loaded(variant: Variant, device: torch.device) -> tuple[Any, Any]:
    """The binary, and how its TMA descriptors are encoded."""
    target = target_of(device)
    assert isinstance(target, Gpu)
    # Given the signature that the GPU sees, Triton's launcher unpacks no tuples and encodes no descriptors,
    # which was most of its time.
    flat = SimpleNamespace(signature=flat_signature(variant.signature()), constants={})
    with ThreadPoolExecutor() as meanwhile:
        # Only its C build is wanted here, in the disk cache. `_init_handles` reports any failure of that.
        meanwhile.submit(triton.runtime.driver.active.launcher_cls, flat, None)
        binary = compile_variant(variant, target)
    if (needed := binary.metadata.shared) > target.shared_bytes:
        raise CompilerError(
            f"Triton {triton.__version__} needs {needed} bytes of shared memory "
            f"for {variant.kernel.__name__}, and {target.name} has {target.shared_bytes}"
        )
    binary.src, encodings = flat, getattr(binary.metadata, "tensordesc_meta", None)
    if encodings:
        binary.metadata = binary.metadata._replace(tensordesc_meta=None)
    with torch.cuda.device(device):
        binary._init_handles()
    return binary, encodings


def flat_signature(signature: dict[str, Any]) -> dict[int, str]:
    """All pointers are alike, so that kernels share launchers, which Triton 3.6 compiles from C."""
    types = []
    for name in _flattened(signature.values()):
        if name.startswith("tensordesc"):
            rank = name[: name.index("]")].count(",") + 1
            types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
        elif name != "constexpr":
            types.append("*i8" if name.startswith("*") else name)
    return dict(enumerate(types))


def _flattened(values: Any) -> list[Any]:
    flat = []
    for value in values:
        if isinstance(value, tuple):
            flat += _flattened(value)
        else:
            flat.append(value)
    return flat
