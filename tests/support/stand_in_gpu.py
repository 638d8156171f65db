"""Lets CPU tensors pose as an H100's. Kernels are compiled and launched, but into a driver that runs nothing.

That shows the bytes that a GPU would be handed, and nothing of what it would do with them.
"""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia import driver
from triton.compiler import CompiledKernel

from anyhead._api.dispatch import forward
from anyhead._runtime import launcher
from anyhead._spec.target import TARGETS

H100, STREAM = replace(TARGETS["sm_90"], processors=6), 77  # so few that small calls run on hopper
launches = []  # (kernel, grid and block, stream, the words of its arguments)
_kernels, _allocated = {}, {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _on_launch(config, function, parameters):
    (kernel, sizes), words = _kernels[function], []
    *geometry, stream = struct.unpack("7IP", ctypes.string_at(config, 40))
    for index, size in enumerate(sizes):
        raw = ctypes.string_at(parameters[index], size)
        words += [int.from_bytes(raw[start : start + 8], "little") for start in range(0, size, 8)]
    launches.append((kernel, geometry, stream, words))


def _load(binary, usual=CompiledKernel._init_handles):
    usual(binary)
    parameters = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.DOTALL)[1].split(",")
    sizes = [
        128 if "[128]" in text else int(re.search(r"\.[bfsu](\d+)", text)[1]) // 8 for text in parameters
    ]
    _kernels[binary.function] = (binary.hash, sizes)


def _allocate(count, stream):
    memory = torch.empty(count, dtype=torch.uint8)
    _allocated[memory.data_ptr()] = memory
    return memory.data_ptr()


def _build_driver(folder):
    own = Path(__file__).with_name("stand_in_driver.c").read_text()
    tritons = "".join(Path(driver.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    others = {name + version for name in re.findall(r"\b(cu[A-Z]\w+)\(", tritons) for version in ("", "_v2")}
    source = own + "".join(f"int {name}() {{ return 0; }}\n" for name in others if f"{name}(" not in own)
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        folder / "libcuda.so.1",
        "-xc",
        "-",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)


def install(folder):
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    ctypes.c_void_p.in_dll(_build_driver(folder), "on_launch").value = ctypes.cast(
        _on_launch, ctypes.c_void_p
    ).value
    active = driver.CudaDriver()
    active.get_current_device, active.get_current_stream = int, lambda device: STREAM
    active.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(active)
    CompiledKernel._init_handles = _load
    forward.target_of = launcher.target_of = lambda device: H100
    torch.cuda.device, torch.cuda.current_device = contextlib.nullcontext, lambda: None
    torch.cuda.set_device = lambda device: None
    launcher._C = SimpleNamespace(
        _cuda_getDevice=lambda: None,
        _cuda_getCurrentRawStream=lambda device: STREAM,
        _cuda_cudaCachingAllocator_raw_alloc=_allocate,
        _cuda_cudaCachingAllocator_raw_delete=_allocated.pop,
    )
