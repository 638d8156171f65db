"""Runs an older NVIDIA target's code on this GPU: it is planned and generated for that target, and only
assembled for this one. No more CTAs share an SM than would on that target.

That proves its arithmetic and indexing, and compares it with other code, but is not that card's speed.
"""

import os
import tempfile
from dataclasses import replace

import torch


def resident_ctas(target, shared_bytes, warps):
    """As far as shared memory and the count of threads decide. All these cards have the same registers."""
    most_warps = {70: 64, 75: 32, 80: 64}.get(target.capability, 48)
    return max(
        n for n in range(1, most_warps // warps + 1) if n == 1 or target.shared_bytes_of(n) >= shared_bytes
    )


def translate_from(name):
    os.environ["TRITON_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), f"anyhead-translated-from-{name}")
    from triton.backends.nvidia import compiler

    from anyhead._api.dispatch import forward
    from anyhead._runtime import compat, launcher
    from anyhead._spec.target import target_named, target_of

    def loaded(binary, signature, usual=compat.loaded):
        shared, here = compat.shared_bytes(binary), target_of(torch.device("cuda", 0))
        ctas = resident_ctas(target_named(name), shared, binary.metadata.num_warps)
        compat.set_shared_bytes(binary, -(-max(shared, here.shared_bytes_of(ctas + 1) + 1) // 128) * 128)
        return usual(binary, signature)

    compat.loaded = loaded
    major, minor = torch.cuda.get_device_capability()
    assemble = compiler.CUDABackend.make_cubin
    compiler.sm_arch_from_capability = lambda capability: f"sm_{capability}"
    compiler.CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, major * 10 + minor
    )
    older = replace(target_named(name), processors=target_of(torch.device("cuda", 0)).processors)
    forward.target_of = launcher.target_of = lambda device: (
        older if device.type == "cuda" else target_of(device)
    )
