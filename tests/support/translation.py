"""Runs an older NVIDIA target's code on this GPU: it is planned and generated for that target, and only
assembled for this one. That proves its arithmetic and indexing, not its speed."""

import os
import tempfile

import torch


def translate_from(name):
    os.environ["TRITON_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), f"anyhead-translated-from-{name}")
    from triton.backends.nvidia import compiler

    from anyhead._api.dispatch import forward
    from anyhead._runtime import launcher
    from anyhead._spec.target import target_named, target_of

    major, minor = torch.cuda.get_device_capability()
    assemble = compiler.CUDABackend.make_cubin
    compiler.sm_arch_from_capability = lambda capability: f"sm_{capability}"
    compiler.CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, major * 10 + minor
    )
    forward.target_of = launcher.target_of = lambda device: (
        target_named(name) if device.type == "cuda" else target_of(device)
    )
