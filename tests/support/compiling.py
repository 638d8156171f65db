"""Compiles planned kernels with no GPU and prints what came out, as JSON: python compiling.py TARGET ...

It runs in a process of its own, since the interpreter and the compiler cannot share one.
"""

import contextlib
import gc
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from register_operands import kept_operands
from triton.backends.nvidia import driver

import anyhead
from anyhead._api.checks.call import checked_call
from anyhead._api.dispatch import backward
from anyhead._api.dispatch.forward import plan_for, planned_launches
from anyhead._api.mods.tracing import with_mods_traced
from anyhead._kernels.small import cache_write
from anyhead._planning import bwd_sm90, fwd_decode, fwd_portable_fitting, fwd_sm80
from anyhead._runtime.compiler import compile_variant
from anyhead._runtime.launcher import flat_signature
from anyhead._spec.call import Packing
from anyhead._spec.formats import FORMATS
from anyhead._spec.options import from_keywords
from anyhead._spec.problem import describe
from anyhead._spec.target import target_named
from anyhead._spec.writes import Rotary, Write

INSTRUCTIONS = r"wgmma\.mma_async|mma\.sync|tcgen05\.mma|cp\.async\.bulk\.tensor|HMMA|v_mfma|v_wmma"
ONE_OF_EACH_KIND = "sm_70 sm_75 sm_86 sm_90 sm_100 gfx1030 gfx942"
EVERYTHING = "ANYHEAD_TEST_EVERYTHING" in os.environ


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(
    dim, q_len=4096, v_dim=None, dtype=torch.float16, format=None, group=1, paged=False, keys=4096, **options
):
    def cache():
        shape = (256, 16, 8, dim) if paged else (1, keys, 8, dim)
        data = anyhead.Quantized.empty(shape, format, device="meta") if format else meta(*shape, dtype=dtype)
        return anyhead.Paged(data, meta(1, 256, dtype=torch.int32)) if paged else data

    k = cache()
    q = meta(1, q_len, 8 * group, dim, dtype=dtype)
    options = with_mods_traced(q, k, from_keywords(**options))
    return checked_call(q, k, k[..., :v_dim] if v_dim else cache(), options)


def mixed(dim, **layer):
    """A packed batch over pages, whose work the device lists."""
    one, ints = call(dim, group=4, paged=True, causal=True, **layer), partial(meta, dtype=torch.int32)
    table = ints(8, 256)
    k, v = (replace(x, table=table) for x in (one.k, one.v))
    return replace(one, k=k, v=v, kv_lens=ints(8), packing=Packing(ints(9), None, None, None))


def programmed(dim, q_len=4096, size=128, **layer):
    """With a BlockMask, and a function of most kinds of operation that captures tensors."""
    table, ids, gain = meta(8, 65), meta(4096, dtype=torch.int64), meta()

    def score_mod(s, b, h, i, j):
        steps = torch.log1p((i - j).abs() * 0.5).round().long() + 2 ** (h % 3) + (ids[j] >> 1) // (h + 1)
        return 20 * torch.tanh(s / 20) + table[h, steps.clamp(max=64)] * gain + ((j / 3) % 2.5) ** gain

    lists = (meta(1, 1, 4096 // size, *last, dtype=torch.int32) for last in ((), (4096 // size,)))
    mask = SimpleNamespace(
        **dict(zip(("kv_num_blocks", "kv_indices"), lists, strict=True)), full_kv_num_blocks=None,
        full_kv_indices=None, BLOCK_SIZE=(size, size), seq_lengths=(4096, 4096),
        mask_mod=lambda b, h, i, j: ((i // 96 - j // 96).abs() <= 6) & (ids[i] == ids[j]),
    )  # fmt: skip
    return call(dim, q_len, **{"mask": mask, "score_mod": score_mod} | layer)


def shapes():
    """Name: (call, the targets that compile it by default; "newest" stands for the newest Triton's)."""
    options = {"mask": meta(4, 4096), "softcap": 30.0, "causal": True}
    bias = {"mask": meta(4096, 4096), "softcap": 30.0}
    slopes, indices = meta(8, dtype=torch.float32), meta(1, 2, 256, dtype=torch.int32)
    quantised = call(64, 4, dtype=torch.bfloat16, format="q8_0", paged=True, **options)
    return {
        "d72": (call(72, causal=True), "every newest"),
        "d40": (call(40), "sm_75 sm_90"),
        "d1024": (call(1024, 16), "sm_75 sm_100 gfx942"),
        "latent": (
            call(576, 1, 512, group=20),
            "sm_75 sm_86 sm_90 sm_100 sm_121 gfx1030 gfx942 newest-sm_90",
        ),
        "fp8": (call(64, 1, format="f8_e4m3", group=4), "sm_89 gfx1100"),
        "bf16 options": (quantised, "sm_75 sm_86 gfx942 newest-sm_80"),
        "without Gluon": (call(40), "sm_75"),
        "forced tile": (call(72), ""),
        "forced turing": (call(40), ""),
        "d128 bias": (call(128, **bias), "sm_80 sm_90"),
        "d112 bf16": (call(112, dtype=torch.bfloat16), ""),
        "d256": (call(256, causal=True), "sm_80 sm_90"),
        "d160": (call(160, 1024, keys=1024), "newest-sm_90"),
        "d128 long": (call(128, keys=2**16), "sm_80 newest-sm_90"),
        "latent long": (call(576, 256, 512, group=16, keys=2**16), ""),
        "d72 padding": (call(72, mask=meta(1, 1, 1, 4096, dtype=torch.bool)), "sm_90"),
        "192/128": (call(192, v_dim=128), ""),
        "serving d128": (mixed(128), "sm_80 sm_90 newest-sm_90"),
        "serving latent": (mixed(576, v_dim=512), "sm_90"),
        "serving q8_0": (call(64, 32, dtype=torch.bfloat16, format="q8_0", group=4), "sm_90 newest-sm_90"),
        "serving invariant": (replace(call(64, 1, causal=True), batch_invariant=True), "sm_90"),
        "decoding heads": (call(128, 1, format="q4_0", keys=2**16), "sm_90"),
        "decoding q8_0": (call(64, 1, dtype=torch.bfloat16, format="q8_0", paged=True), "newest-sm_90"),
        "short": (call(32, 49, keys=49, group=64, mask=meta(49, 49)), "sm_80 sm_90 gfx942"),
        "8 bits": (call(72, causal=True, precision="8bit"), "sm_86 sm_90 newest-sm_86 newest-sm_90"),
        "d9": (call(9), "sm_80"),
        "d40 fp32": (call(40, dtype=torch.float32), "sm_80"),
        "selected": (call(64, 2, group=16, kv_indices=indices), "sm_80"),
        **{name: (call(128, 1, format=name), "sm_80") for name in ("q5_1", "iq4_nl", "q2_0")},
        "max logit": (call(72, dropout=0.1, return_max_logit=True), "sm_86 sm_90"),
        "mods": (programmed(72, dropout=0.1), "sm_75 sm_86 sm_90 gfx942 newest-sm_90"),
        "mods straddling": (programmed(64, size=16, score_mod=None), "sm_90"),
        "mods decoding": (programmed(64, 1, format="q8_0", mask=None), "sm_80"),
        "backward mods": (programmed(64, dropout=0.1), "sm_90"),
        "backward mods d256": (programmed(256, size=16, dtype=torch.bfloat16), ""),
        "backward d72": (call(72, causal=True), f"{ONE_OF_EACH_KIND} newest-sm_75 newest-sm_90"),
        "backward d256 options": (call(256, dropout=0.1, **bias), "sm_75"),
        "backward d64 long": (call(64, keys=2**16), "sm_90"),
        "backward d64 options": (call(64, dropout=0.1, alibi_slopes=slopes, **bias), "sm_90 newest-sm_90"),
        "backward selected": (call(64, 2, group=16, kv_indices=indices), "sm_80 gfx942"),
        "backward d192 pair": (call(192, v_dim=128, dropout=0.1), "sm_90"),
        "backward d1024": (call(1024), ""),
        "backward d128": (call(128), ""),
        "backward d256": (call(256), ""),
        "backward d128 options": (call(128, dropout=0.1, **bias), ""),
        "backward d128 fp32": (call(128, dtype=torch.float32), ""),
    }


def calls(target):
    is_oldest = triton.__version__.startswith("3.6")
    names = {"every", target.name} if is_oldest else {"newest", f"newest-{target.name}"}
    return {
        name: checked
        for name, (checked, targets) in shapes().items()
        if names & {*targets.split()} or (EVERYTHING and (target.name == "sm_90" or "forced" not in name))
    }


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
        "has_one_copy": "bar.sync %own_barrier" in assembly,
        "copies_operands": copies_operands(assembly),
        "serialised": "wgmma.mma_async instructions are serialized" in log.getvalue(),
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes stack frame", log.getvalue()))),
        "kept_operands": kept_operands(machine_code(binary.asm["cubin"])) if "wgmma" in assembly else [],
    }


def copies_operands(ptx):
    operands = ",".join(re.findall(r"wgmma\.mma_async\S+ \{[^}]+\}, \{([^}]+)", ptx)).split(",")
    return not {*operands}.isdisjoint(re.findall(r"mov\.b32 (%r\d+), %r\d+;", ptx))


def machine_code(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def cache_writes():
    """Each format, with a rotation; and a decoding step."""
    new, slots, rotary = (
        meta(1, 3, 8, 128),
        meta(3, dtype=torch.int32),
        Rotary(meta(9, 32), meta(9, 32), False),
    )
    names = [*FORMATS] if EVERYTHING else ["q5_0", "f8_e4m3"]
    for pair in zip(names, reversed(names), strict=True):
        k, v = (call(128, format=name).k for name in pair)
        yield cache_write.to_slots([Write(k, new, rotary), Write(v, new)], slots, slots, False)
        if not EVERYTHING:
            break
    step = replace(call(128, 3, paged=True), kv_lens=slots[:1], lost=meta(1, dtype=torch.bool))
    writes = [Write(step.k, new, rotary), Write(step.v, new), Write(call(128).k, new, rotary)]
    yield cache_write.appending(writes, slots[:1], step, False)


def estimates_of(checked, target):
    """The planner's, of shared memory in each of bwd_sm90's passes."""
    plan = backward.plan_for(checked, target)
    for config, which in zip(plan.configs, plan.passes, strict=True):
        yield bwd_sm90.shared_bytes(config, describe(checked), which)


def report_for(target):
    report, gradients = {}, {}
    for name, checked in calls(target).items():
        if name.startswith("backward"):
            launches = backward.planned_launches(checked, target)[1:]
            # Unless bwd_sm90 takes the first pass for dQ, the second nearly repeats it.
            if not EVERYTHING and target.name != "sm_90":
                launches = [*{launch.kernel: launch for launch in launches}.values()]
            estimates = estimates_of(checked, target)
            for index, launch in enumerate(launches):
                estimate = next(estimates) if launch.kernel.__name__ == "bwd_sm90" else target.shared_bytes
                gradients[f"{name} {index}"] = build(launch, target) | {
                    "kernel": launch.kernel.__name__,
                    "estimated_bytes": estimate,
                }
            continue
        usable = (
            replace(target, runs_gluon=False) if "Gluon" in name and target.vendor == "nvidia" else target
        )
        forced = name.split()[1] if name.startswith("forced") else None
        with anyhead.use_kernel(forced) if forced else contextlib.nullcontext():
            plan = plan_for(checked, usable)
        launches = planned_launches(checked, target, plan)
        built = {launch.kernel.__name__: build(launch, target) for launch in launches}
        estimate = None
        if plan.kernel == "fwd_decode":
            estimate = max(fwd_decode.shared_bytes(plan.config, describe(checked)), plan.least_shared + 128)
        elif plan.kernel == "fwd_sm80":
            own = fwd_sm80.shared_bytes(plan.config, describe(checked), plan.multiply.in_fp32)
            estimate = max(own, plan.least_shared + 128)
        elif plan.family != "hopper":
            estimate = max(
                fwd_portable_fitting.shared_bytes(plan.config, describe(checked), plan.multiply),
                plan.least_shared + 128,
            )
        report[name] = next(x for kernel, x in built.items() if kernel.startswith("fwd_")) | {
            "family": plan.family,
            "estimated_bytes": estimate,
        }
    if EVERYTHING or target.name in ("sm_80", "gfx942"):
        for launch in cache_writes():
            build(launch, target)
    return {"triton": triton.__version__, "kernels": report, "backward": gradients}


if __name__ == "__main__":
    gc.freeze()
    # Hashing all of Triton for the cache's key takes seconds.
    triton.runtime.cache.triton_key = lambda: triton.__version__
    json.dump({name: report_for(target_named(name)) for name in sys.argv[1:]}, sys.stdout)
