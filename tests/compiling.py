"""Compiles planned kernels with no GPU and prints what came out, as JSON: python compiling.py TARGET

It runs in a process of its own, since the interpreter and the compiler cannot share one.
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver

import anyhead
from anyhead._interface import gradients
from anyhead._interface.dispatch import plan_for, planned_launches
from anyhead._interface.layouts import dense_call
from anyhead._interface.options import Options
from anyhead._kernels.launcher import flat_signature
from anyhead._kernels.runtime import compile_variant
from anyhead._kernels.scatter import launch as scatter
from anyhead._planning import decoding, fitting
from anyhead._spec.plan import DecodingConfig
from anyhead._spec.problem import describe
from anyhead._spec.target import target_named

INSTRUCTIONS = r"wgmma\.mma_async|mma\.sync|tcgen05\.mma|cp\.async\.bulk\.tensor|HMMA|v_mfma|v_wmma"
LIKE_ANOTHER = {"sm_89", "sm_120", "sm_121", "gfx1201", "gfx90a", "gfx950"}  # which gets all the shapes
EVERYTHING = "ANYHEAD_TEST_EVERY_SHAPE" in os.environ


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


def calls(target):
    """Name: (call, forced family)."""
    options = {"mask": meta(4, 4096), "softcap": 30.0, "causal": True}
    everywhere = {
        "d40": call(40),
        "d72": call(72, causal=True),
        "d1024": call(1024, 16),
        "latent": call(576, 1, 512, group=20),
        "fp8": call(64, 1, format="f8_e4m3", group=4),
        "bf16 options": call(64, 4, dtype=torch.bfloat16, format="q8_0", paged=True, **options),
    }
    chosen = {name: (checked, None) for name, checked in everywhere.items()}
    is_oldest = triton.__version__.startswith("3.6")
    if not is_oldest and target.name != "sm_90":  # the slowest to compile
        del chosen["d1024"], chosen["latent"]
    if target.name in LIKE_ANOTHER and not EVERYTHING:
        return {name: chosen[name] for name in ("d72", "latent")}
    if target.name == "sm_90":
        chosen |= {"forced tile": (call(72), "tile"), "forced turing": (call(40), "turing")}
        chosen["d128 bias"] = call(128, mask=meta(4096, 4096), softcap=30.0), None
        if not is_oldest:
            del chosen["forced tile"], chosen["forced turing"], chosen["d1024"], chosen["d40"]
    if target.name in ("sm_80", "sm_90") and is_oldest:
        more = {
            "d112 bf16": call(112, dtype=torch.bfloat16),
            "d256": call(256, causal=True),
            "d72 padding": call(72, mask=meta(1, 1, 1, 4096, dtype=torch.bool)),
            "192/128": call(192, v_dim=128),
        }
        if target.name == "sm_80":
            more |= {
                "d128 bias": call(128, mask=meta(4096, 4096), softcap=30.0),
                "d9": call(9),
                "d40 fp32": call(40, dtype=torch.float32),
                "selected": call(64, 2, group=16, kv_indices=meta(1, 2, 256, dtype=torch.int32)),
                **{name: call(64, 1, format=name) for name in ("q5_1", "iq4_nl", "q2_0")},
            }
        chosen |= {name: (checked, None) for name, checked in more.items()}
    return chosen


def backward_calls(target):
    """Name: call."""
    chosen = {"d72": call(72, causal=True)}
    if EVERYTHING or (target.name == "sm_75" and triton.__version__.startswith("3.6")):
        options = {"mask": meta(4096, 4096), "softcap": 30.0, "dropout": 0.1}
        chosen |= {"d256 options": call(256, **options), "d1024": call(1024)}
    if EVERYTHING:
        chosen |= {"d128": call(128), "d256": call(256), "d128 options": call(128, **options)}
        chosen["d128 fp32"] = call(128, dtype=torch.float32)
    return chosen


def build(launch, target):
    triton.knobs.nvidia.dump_ptxas_log = True
    with contextlib.redirect_stdout(io.StringIO()) as log:
        binary = compile_variant(launch.variant(), target)
    if target.vendor == "amd":
        assembly, built_for = binary.asm["amdgcn"], binary.metadata.target.arch
    else:
        assembly, built_for = binary.asm["ptx"], f"sm_{binary.metadata.target.arch}"
        if target.capability == 75:  # one disassembler does not read every target
            assembly += machine_code(binary.asm["cubin"])
        if hasattr(driver, "make_launcher"):  # some arguments compile and yet cannot be launched
            driver.make_launcher({}, flat_signature(binary.src.signature), None)
    return {
        "target": built_for,
        "shared_bytes": binary.metadata.shared,
        "instructions": sorted(set(re.findall(INSTRUCTIONS, assembly))),
        "product_widths": sorted({int(width) for width in re.findall(r"\.m64n(\d+)k16", assembly)}),
        "serialised": "wgmma.mma_async instructions are serialized" in log.getvalue(),
    }


def machine_code(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def main(target):
    report = {}
    for name, (checked, forced) in calls(target).items():
        with anyhead.use_kernel(forced) if forced else contextlib.nullcontext():
            plan = plan_for(checked, target)
        launches = planned_launches(checked, target, plan)
        built = {launch.kernel.__name__: build(launch, target) for launch in launches}
        estimate = None
        if isinstance(plan.config, DecodingConfig):
            estimate = max(decoding.shared_bytes(plan.config, describe(checked)), plan.least_shared + 128)
        elif plan.family != "hopper":
            estimate = max(
                fitting.shared_bytes(plan.config, describe(checked), plan.multiply), plan.least_shared + 128
            )
        report[name] = built["attend"] | {"family": plan.family, "estimated_bytes": estimate}
    backward = {
        f"{name} {index}": build(launch, target)
        for name, checked in backward_calls(target).items()
        for index, launch in enumerate(gradients.planned_launches(checked, target)[1:])
    }
    build(*scatter.launches(meta(4, 16, 2, 72), meta(3, 2, 72), meta(3, dtype=torch.int32)), target)
    json.dump({"triton": triton.__version__, "kernels": report, "backward": backward}, sys.stdout)


if __name__ == "__main__":
    main(target_named(sys.argv[1]))
