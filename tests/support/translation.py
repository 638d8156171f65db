"""Runs an older NVIDIA target's code on this GPU: it is planned and generated for that target, and only
assembled for this one. No more CTAs share an SM than would on that target.

That proves its arithmetic and indexing, and compares it with other code, but is not that card's speed.
As a program it runs a command of anyhead: python tests/support/translation.py sm_86 bench encoder
"""

import os
import sys
import tempfile
from dataclasses import replace
from unittest.mock import patch

import torch

from anyhead._spec.chunks import padded


def resident_ctas(target, shared_bytes, warps):
    """As far as shared memory and the count of threads decide. All these cards have the same registers."""
    most_warps = {70: 64, 75: 32, 80: 64}.get(target.capability, 48)
    return max(
        n for n in range(1, most_warps // warps + 1) if n == 1 or target.shared_bytes_of(n) >= shared_bytes
    )


def assemble_for(capability):
    """Whatever target the code was generated for. Other processes must not find it in their disk cache."""
    import triton
    from triton.backends.nvidia import compiler

    with patch.object(triton.knobs, "propagate_env", False):
        triton.knobs.cache.dir = os.path.join(tempfile.gettempdir(), f"anyhead-translated-to-{capability}")
    assemble = compiler.CUDABackend.make_cubin
    compiler.sm_arch_from_capability = lambda capability: f"sm_{capability}"
    compiler.CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, capability
    )


def translate_from(name):
    from anyhead._api.dispatch import forward
    from anyhead._runtime import compat, launcher, parallel
    from anyhead._spec.target import target_named, target_of

    here = target_of(torch.device("cuda", 0))
    older = replace(target_named(name), processors=here.processors)

    def loaded(binary, signature, usual=compat.loaded):
        shared = compat.shared_bytes(binary)
        ctas = resident_ctas(older, shared, binary.metadata.num_warps)
        compat.set_shared_bytes(binary, padded(max(shared, here.shared_bytes_of(ctas + 1) + 1), 128))
        return usual(binary, signature)

    assemble_for(here.capability)
    compat.loaded = loaded
    parallel._WORKER = f"import translation; translation.assemble_for({here.capability}); {parallel._WORKER}"
    forward.target_of = launcher.target_of = lambda device: (
        older if device.type == "cuda" else target_of(device)
    )


if __name__ == "__main__":
    from anyhead._tools.cli.app import main

    translate_from(sys.argv.pop(1))
    main()
