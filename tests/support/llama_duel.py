"""Times anyhead beside llama.cpp's CUDA attention: python tests/support/llama_duel.py BUILD CASES.csv

`scripts/build-llama-cpp` makes the build, and docs/ggml.md describes the cases' columns. Both get the same
bytes, and must agree within llama.cpp's tolerance. Each repeats its call within a CUDA graph.
"""

import argparse
import ctypes
import json
import statistics
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from ggml_cases import LIMIT, make_arguments, read_cases, variants_of
from translation import translate_from

import anyhead
from anyhead import ggml
from anyhead._api.dispatch.forward import gpu_for
from anyhead._runtime import launcher
from anyhead._spec.formats import FORMATS
from anyhead._tools.bench.timing import beside_peers, device_name, microseconds, wall_microseconds

GPU = torch.device("cuda", 0)
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # ggml's numbers
FP32_PRECISION = 10
GRAPH_US = 3000


class Settings(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


# Each one's result, and then its parameters.
FUNCTIONS = {
    "backend_cuda_init": (c_void_p, c_int),
    "init": (c_void_p, Settings),
    "new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "view_4d": (c_void_p, c_void_p, c_void_p, *[c_int64] * 4, *[c_size_t] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "prec_set_acc": (c_bool, c_void_p, c_int),
    "flash_attn_ext_set_n_kv_max": (None, c_void_p, c_int),
    "flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_add_node": (None, c_void_p, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "free": (None, c_void_p),
}


def opened(build):
    library, functions = ctypes.CDLL(str(build / "libggml.so")), {}
    for name, (result, *parameters) in FUNCTIONS.items():
        functions[name] = getattr(library, f"ggml_{name}")
        functions[name].restype, functions[name].argtypes = result, parameters
    return SimpleNamespace(**functions, backend=functions["backend_cuda_init"](0))


class Operation:
    """One case in ggml's memory, laid out as it is in ours."""

    def __init__(self, lib, case, given):
        self.lib, self.context, self.copies = lib, lib.init(Settings(2**24, None, True)), {}
        q, k, v = (
            self.view(given[x], type)
            for x, type in zip("qkv", ("f32", case.k_type, case.v_type), strict=True)
        )
        mask = self.view(given["mask"], "f16") if case.mask else None
        self.out = lib.flash_attn_ext(
            self.context, q, k, v, mask, given["scale"], case.max_bias, case.softcap
        )
        lib.prec_set_acc(self.out, FP32_PRECISION)
        lib.flash_attn_ext_set_n_kv_max(self.out, case.n_kv_max)
        if case.sinks:
            lib.flash_attn_ext_add_sinks(self.out, self.view(given["sinks"][None, None, None], "f32"))
        self.is_supported = lib.backend_supports_op(lib.backend, self.out)
        self.buffer = lib.backend_alloc_ctx_tensors(self.context, lib.backend)
        for whole, stored in self.copies.values():
            self.bytes_of(whole, len(stored)).copy_(stored)
        torch.cuda.synchronize()

    def view(self, x, type):
        data, format = x.data if isinstance(x, anyhead.Quantized) else x, FORMATS[type]
        storage = data.untyped_storage()
        if storage.data_ptr() not in self.copies:  # a V within K shares K's
            whole = self.lib.new_tensor_1d(
                self.context, TYPES[type], len(storage) // format.block_bytes * format.block
            )
            self.copies[storage.data_ptr()] = whole, data.new_empty(0, dtype=torch.uint8).set_(storage)
        steps = [step * data.itemsize for step in (*data.stride()[2::-1], data.storage_offset())]
        return self.lib.view_4d(self.context, self.copies[storage.data_ptr()][0], *x.shape[::-1], *steps)

    def bytes_of(self, tensor, count):
        interface = {
            "shape": (count,),
            "typestr": "|u1",
            "data": (self.lib.get_data(tensor), False),
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=GPU)

    def microseconds(self, count):
        graph = self.lib.new_graph(self.context)
        self.lib.build_forward_expand(graph, self.out)
        for _ in range(count - 1):
            self.lib.graph_add_node(graph, self.out)
        run = partial(self.lib.backend_graph_compute, self.lib.backend, graph)
        return statistics.median([wall_microseconds(run, GPU) for _ in range(5)][2:]) / count

    def close(self):
        self.lib.backend_buffer_free(self.buffer)
        self.lib.free(self.context)


def duel(lib, case):
    """None if llama.cpp does not take the case."""
    given = make_arguments(case, GPU)
    theirs, ours = Operation(lib, case, given), partial(ggml.flash_attn_ext, **given)
    try:
        if not theirs.is_supported:
            return None
        out = ours()
        count = min(max(int(GRAPH_US / wall_microseconds(ours, GPU)) * 8, 1), 200)
        ways = (
            partial(microseconds, [ours], GPU, min(count, 16), 3),
            {"peer": partial(theirs.microseconds, count)},
        )
        us, peers_us = beside_peers(*ways, lambda time: time())
        other = theirs.bytes_of(theirs.out, out.nbytes).view(out.dtype).view_as(out)
        difference = float((out - other).square().sum() / out.square().sum())
        return {"case": vars(case), "us": us, "llama_us": peers_us["peer"], "difference": difference}
    finally:
        theirs.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("cases", help="a CSV file")
    parser.add_argument("--translate", metavar="TARGET", help="run anyhead's code for the build's target")
    parser.add_argument("--head-dims", type=int, nargs="+", default=[40, 72, 576], help="as in the build")
    parser.add_argument("--most-scores", type=float, default=2**40, help="leave out larger cases")
    parser.add_argument("--json", type=Path, help="save the results here")
    args = parser.parse_args()
    if args.translate:
        translate_from(args.translate)
    cases = [
        case
        for case in read_cases(args.cases)
        if case.head_dim in args.head_dims and {case.k_type, case.v_type} <= TYPES.keys() and not case.kv_rows
        if case.batch * case.kv_heads * case.gqa * case.q_len * case.kv_len <= args.most_scores
    ]
    lib, results = opened(args.build), []
    launcher.load_all(
        [*{variant: None for case in cases for variant in variants_of(case, gpu_for(GPU))}], GPU
    )
    print(
        f"{device_name(GPU)}, {gpu_for(GPU).name}. Microseconds of anyhead and llama.cpp, and the speed-up:"
    )
    for case in cases:
        shape = f"{case.q_len} x {case.kv_len}, {case.kv_heads * case.gqa}/{case.kv_heads} x {case.head_dim}"
        name = f"{shape}, {case.k_type}, {case.mask_fill}"
        if not (found := duel(lib, case)):
            print(f"{name:50} llama.cpp does not take it")
            continue
        results.append(found)
        verdict = "" if found["difference"] <= LIMIT else f" DIFFERENT by {found['difference']:.1e}"
        us, other = found["us"], found["llama_us"]
        print(f"{name:50}{us:10.1f}{other:10.1f}{other / us:6.2f}{verdict}", flush=True)
    if args.json:
        args.json.write_text(json.dumps({"device": device_name(GPU), "results": results}, indent=1))
    return int(not results or not all(found["difference"] <= LIMIT for found in results))


if __name__ == "__main__":
    sys.exit(main())
