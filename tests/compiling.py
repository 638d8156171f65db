"""Compiles planned kernels with no GPU and prints what came out, as JSON: python compiling.py TARGET

It runs in a process of its own, since the interpreter and the compiler cannot share one.
"""

import contextlib
import io
import json
import re
import sys

import torch
import triton
from triton.backends.nvidia import driver

import anyhead
from anyhead._interface.attention import dense_call
from anyhead._interface.dispatch import plan_for, planned_launches
from anyhead._interface.options import Options
from anyhead._kernels.runtime import compile_variant
from anyhead._kernels.scatter import launch as scatter
from anyhead._planning.mma import shared_bytes
from anyhead._spec.problem import describe
from anyhead._spec.target import target_named


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(dim, q_len=4096, v_dim=None, dtype=torch.float16, format=None, group=1, paged=False, **options):
    def cache():
        shape = (256, 16, 8, dim) if paged else (1, 4096, 8, dim)
        data = anyhead.Quantized.empty(shape, format, device="meta") if format else meta(*shape, dtype=dtype)
        return anyhead.Paged(data, meta(1, 256, dtype=torch.int32)) if paged else data

    k = cache()
    q = meta(1, q_len, 8 * group, dim, dtype=dtype)
    return dense_call(q, k, k[..., :v_dim] if v_dim else cache(), Options(**options))


def calls():
    return {
        "d40": call(40),
        "d72": call(72),
        "d72 bf16 causal": call(72, dtype=torch.bfloat16, causal=True),
        "d112": call(112),
        "d256": call(256, causal=True),
        "d72 padding": call(72, mask=meta(1, 1, 1, 4096, dtype=torch.bool)),
        "d128 bias": call(128, mask=meta(4096, 4096), softcap=30.0),
        "192/128": call(192, v_dim=128),
        "d65": call(65),
        "d72 fp32": call(72, dtype=torch.float32),
        "d1024": call(1024),
        "d1024 fp32": call(1024, dtype=torch.float32),
        "decode": call(128, 1, group=4),
        "latent": call(576, 32, 512, group=20),
        "selected": call(576, 2, 512, group=16, kv_indices=meta(1, 2, 256, dtype=torch.int32)),
        "paged q8_0": call(128, 1, format="q8_0", group=4, paged=True),
        **{name: call(128, 1, format=name) for name in ("q4_0", "q5_1", "iq4_nl", "q1_0", "f8_e4m3")},
    }


def build(launch, target):
    triton.knobs.nvidia.dump_ptxas_log = True
    with contextlib.redirect_stdout(io.StringIO()) as log:
        binary = compile_variant(launch.variant(), target)
    if hasattr(driver, "make_launcher"):  # some arguments compile and yet cannot be launched
        driver.make_launcher(binary.src.constants, binary.src.signature, binary.metadata.tensordesc_meta)
    ptx = binary.asm["ptx"]
    return {
        "target": f"sm_{binary.metadata.target.arch}",
        "shared_bytes": binary.metadata.shared,
        "instructions": sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor", ptx))),
        "serialised": "wgmma.mma_async instructions are serialized" in log.getvalue(),
        "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1]),
    }


def main(target):
    triton.knobs.compilation.always_compile = True  # ptxas's log is not cached
    report = {}
    for name, checked in calls().items():
        plan = plan_for(checked, target)
        built = {
            launch.kernel.__name__: build(launch, target) for launch in planned_launches(checked, target)
        }
        estimate = shared_bytes(plan.config, describe(checked)) if plan.family == "mma" else None
        report[name] = built["attend"] | {"family": plan.family, "estimated_bytes": estimate}
    build(*scatter.launches(meta(4, 16, 2, 72), meta(3, 2, 72), meta(3, dtype=torch.int32)), target)
    json.dump({"triton": triton.__version__, "kernels": report}, sys.stdout)


if __name__ == "__main__":
    main(target_named(sys.argv[1]))
