"""Runs a list of llama.cpp's attention test cases: python tests/support/ggml_cases.py CASES.csv

docs/ggml.md describes the columns. Inputs and the float64 reference are made on the device.
"""

import argparse
import csv
import math
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from types import SimpleNamespace

import torch

import anyhead
from anyhead import ggml
from anyhead._adapters.ggml.shapes import ggml_call
from anyhead._api.dispatch.forward import planned_launches
from anyhead._spec.target import target_named, target_of

LIMIT = 5e-4
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
COLUMNS = {
    **dict.fromkeys(["head_dim", "v_dim", "kv_heads", "gqa", "batch", "kv_len", "q_len", "scale_dim"], int),
    **dict.fromkeys(
        ["mask", "sinks", "permute", "v_in_k", "n_kv_max", "kv_rows", "pool_rows", "kv_view"], int
    ),
    **dict.fromkeys(["q_pad", "mask_heads", "mask_batch"], int),
    **dict.fromkeys(["max_bias", "softcap", "q_range"], float),
    **dict.fromkeys(["k_type", "v_type", "mask_fill"], str),
}


def read_cases(path):
    def cell(row, column, line):
        try:
            return COLUMNS[column](row[column].strip())
        except (KeyError, ValueError):
            problem = f"is {row[column]!r}, not {COLUMNS[column].__name__}" if column in row else "is missing"
            sys.exit(f"{path}, line {line}: column {column} {problem}; docs/ggml.md has the CSV format")

    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="", skipinitialspace=True)
        cases = [
            SimpleNamespace(**{column: cell(row, column, reader.line_num) for column in COLUMNS})
            for row in reader
        ]
    return cases or sys.exit(f"{path} has no cases")


def uniform(shape, bound, device):
    return torch.empty(shape, device=device).uniform_(-bound, bound)


def make_cache(case, format, width, device):
    """(batch, heads, tokens, width), lying in memory as the case says."""
    batch, tokens = (1, case.pool_rows) if case.kv_rows else (case.batch, case.kv_len)
    copies = 2 if case.kv_view else 1
    tokens_first = case.permute or case.kv_rows
    shape = (
        (batch, tokens, case.kv_heads * copies) if tokens_first else (batch, case.kv_heads, tokens * copies)
    )
    if device == "meta":
        data = anyhead.Quantized.empty((*shape, width), format, device=device).data
    else:
        data = anyhead.quantize(uniform((*shape, width), 1, device), format).data
    data = (data.transpose(1, 2) if tokens_first else data)[:, : case.kv_heads, :tokens]
    return data.view(DTYPES[format]) if format in DTYPES else anyhead.Quantized(data, format)


def make_kv_rows(case, device):
    rows = torch.full((case.batch, case.kv_len), -1, dtype=torch.int32, device=device)
    for b in range(case.batch):
        used = min(case.pool_rows, case.kv_len - 37 * b % (case.kv_len // 2))
        rows[b, :used] = torch.randperm(case.pool_rows, device=device)[:used]
    return rows


def make_mask(case, kv_rows, device):
    shape = (case.mask_batch, case.mask_heads, case.q_len, case.kv_len)
    if device == "meta":
        return torch.empty(shape, dtype=torch.float16, device=device)
    b, g, i, j = (
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape)
    )
    mask = uniform(shape, 1, device)
    if case.mask_fill == "random":
        for _ in range(int(0.2 * mask.numel() / 8192)):
            batch, head, query, key = map(random.randrange, shape)
            mask[batch, head, query : query + 64, key : key + 128] = random.choice([0, -math.inf])
    elif case.mask_fill == "sparse":
        row = (b * case.mask_heads + g) * case.q_len + i
        kept = mask.argsort(-1).argsort(-1) < case.n_kv_max - row % min(case.n_kv_max, 17)
        mask = (-(1 + (kept.cumsum(-1) - 1 + row) % 7) / 32).where(kept, -math.inf)
    elif case.mask_fill == "per_head":
        values = ((j + 3 * i + 5 * g + 7 * b) % 17 - 8) / 8
        mask = values.where(j < (g + 1) * case.kv_len // case.mask_heads, -math.inf)
    elif case.mask_fill == "rows":
        padding = kv_rows[: case.mask_batch, None, None] < 0
        mask = mask.masked_fill(padding | ((j + 3 * i + 5 * b) % 11 == 0), -math.inf)
    else:
        raise ValueError(f"mask_fill={case.mask_fill!r} is unknown; use random, sparse, per_head or rows")
    return mask.half()


def make_arguments(case, device):
    heads = case.kv_heads * case.gqa
    axes = (case.q_len, heads) if case.permute and not case.kv_rows else (heads, case.q_len)
    q = uniform((case.batch, *axes, case.head_dim + case.q_pad), case.q_range, device)[..., : case.head_dim]
    k = make_cache(case, case.k_type, case.head_dim, device)
    kv_rows = make_kv_rows(case, device) if case.kv_rows else None
    return {
        "q": q.transpose(1, 2) if case.permute and not case.kv_rows else q,
        "k": k,
        "v": k[..., : case.v_dim] if case.v_in_k else make_cache(case, case.v_type, case.v_dim, device),
        "mask": make_mask(case, kv_rows, device) if case.mask else None,
        "scale": case.scale_dim**-0.5,
        "max_bias": case.max_bias,
        "logit_softcap": case.softcap,
        "sinks": uniform((heads,), 10, device) if case.sinks else None,
        "n_kv_max": case.n_kv_max,
        "kv_rows": kv_rows,
    }


def exact_result(q, k, v, mask, scale, max_bias, logit_softcap, sinks, n_kv_max, kv_rows):
    batch, heads, q_len, _ = q.shape
    k, v = ((x.dequantize() if isinstance(x, anyhead.Quantized) else x).double() for x in (k, v))
    if kv_rows is not None:
        k, v = (pool[0][:, kv_rows.clamp(min=0)].transpose(0, 1) for pool in (k, v))
    scores = (q.double().reshape(batch, k.shape[1], -1, q.shape[-1]) @ k.mT).view(
        batch, heads, q_len, -1
    ) * scale
    if logit_softcap:
        scores = logit_softcap * (scores / logit_softcap).tanh()
    if mask is not None:
        whole = 2 ** int(math.log2(heads))
        exponents = [
            (h + 1) / whole if h < whole else (2 * (h - whole) + 1) / (2 * whole) for h in range(heads)
        ]
        slopes = scores.new_tensor([2 ** (-max_bias * exponent) for exponent in exponents])
        scores += slopes[:, None, None] * mask.repeat(batch // len(mask), heads // mask.shape[1], 1, 1)
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.double()
    scores = torch.cat([scores, sink[:, None, None].expand(batch, heads, q_len, 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., :-1]
    return (
        (weights.reshape(batch, k.shape[1], -1, k.shape[2]) @ v).view(batch, heads, q_len, -1).transpose(1, 2)
    )


def error_of(arguments):
    """llama.cpp's measure: the squared error over the squared result."""
    out, exact = ggml.flash_attn_ext(**arguments), exact_result(**arguments)
    assert out.dtype == torch.float32
    assert out.is_contiguous()
    assert out.shape == exact.shape
    return float((out - exact).square().sum() / out.double().square().sum().clamp(min=1e-300))


def variants_of(case, target):
    return [
        launch.variant() for launch in planned_launches(ggml_call(**make_arguments(case, "meta")), target)
    ]


def errors_of(cases, device, seed):
    random.seed(seed)
    torch.manual_seed(seed)
    errors = [error_of(make_arguments(case, device)) for case in cases]
    torch.cuda.empty_cache()  # the processes share the card
    return errors


def by_kernels(cases, target):
    """The cases in groups that share their attention kernel, and the count of all kernel variants."""
    groups, variants = {}, set()
    for case in cases:
        used = variants_of(case, target)
        variants.update(used)
        groups.setdefault(next(v for v in used if v.kernel.__name__.startswith("fwd_")), []).append(case)
    return sorted(groups.values(), key=len, reverse=True), len(variants)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", help="a CSV file")
    parser.add_argument("--sample", type=int, help="run only this many cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--count-for", metavar="TARGET", help="only count the kernel variants, such as for sm_90"
    )
    args = parser.parse_args()
    cases = read_cases(args.cases)
    cases = random.Random(args.seed).sample(cases, min(args.sample, len(cases))) if args.sample else cases
    device, start = "cuda" if torch.cuda.is_available() else "cpu", time.perf_counter()

    groups = [cases[first : first + 50] for first in range(0, len(cases), 50)]
    if args.count_for or device == "cuda":
        target = target_named(args.count_for) if args.count_for else target_of(torch.device(device))
        groups, count = by_kernels(cases, target)
        print(f"{len(cases)} cases use {count} kernel variants on {target.name}", flush=True)
        if args.count_for:
            return 0

    results = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count(), 16), spawn, torch.set_num_threads, (1,)) as pool:
        tasks = {
            pool.submit(errors_of, group, device, args.seed + i): group for i, group in enumerate(groups)
        }
        for done, task in enumerate(as_completed(tasks), 1):
            results += zip(tasks[task], task.result(), strict=True)
            if done % 25 == 0:
                print(f"{len(results)} run after {time.perf_counter() - start:.0f} s", flush=True)
    errors = [error for _, error in results]
    failed = [(case, error) for case, error in results if not error <= LIMIT]
    for case, error in failed:
        print(f"error {error:.1e}: {vars(case)}")
    print(f"{device}, {time.perf_counter() - start:.0f} s; the largest error is {max(errors, default=0):.1e}")
    print(f"{len(cases) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
