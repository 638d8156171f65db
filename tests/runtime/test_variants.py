"""New lengths compile few kernels, and the disk cache keeps those."""

import io
import pickle
from ast import literal_eval
from collections import defaultdict
from itertools import product

import torch
from fresh_process import in_a_fresh_process
from inputs import meta
from torch.nn.attention.flex_attention import BlockMask

import anyhead
from anyhead._api.checks.call import checked_call
from anyhead._api.dispatch import backward
from anyhead._api.dispatch.forward import planned_launches
from anyhead._api.explanation import call_of
from anyhead._spec.call import Packing
from anyhead._spec.options import Options
from anyhead._spec.target import TARGETS


def counts_of_variants(step):
    """Over 200 lengths, for each kind of call. A step of 20 gives only odd lengths, in one size of batch."""
    target, found = TARGETS["sm_90"], defaultdict(set)
    for n, is_prefill in product(range(1, 4000, step), (False, True)):
        batch, q_len = n % 5 + 1, n if is_prefill else 1
        q, k, v = meta(128, q_len, n, batch, kv_heads=4)
        wide, latent, _ = meta(576, q_len, n, batch, heads=20, kv_heads=1)
        cache, starts = (
            anyhead.Quantized.empty(k.shape, "q8_0", device="meta"),
            q.new_empty(4, dtype=torch.int32),
        )
        calls = {
            "plain": checked_call(q, k, v, Options(causal=True)),
            "masked": checked_call(q, k, v, Options(mask=q.new_empty(n, dtype=torch.bool))),
            "quantised": checked_call(q, cache, cache, Options(causal=True)),
            "latent": checked_call(wide, latent, latent[..., :512], Options(causal=True)),
            "packed": checked_call(q[0], k[0], v[0], Options(packing=Packing(starts, starts, None, None))),
        }
        for name, call in calls.items():
            found[name] |= {launch.variant() for launch in planned_launches(call, target)}
        found["backward"] |= {
            launch.variant() for launch in backward.planned_launches(calls["plain"], target)
        }
    return {name: len(variants) for name, variants in found.items()}


def test_new_lengths_compile_only_a_few_kernels():
    script = "import test_variants as t; print([t.counts_of_variants(step) for step in (19, 20)])"
    for counts in literal_eval(in_a_fresh_process(script)):
        assert counts.pop("masked") <= 12, counts  # with the passes over the mask
        assert counts.pop("quantised") <= 12, counts  # read in three ways: decoding, converting, from scratch
        assert max(counts.values()) <= 10, counts


def variants_with_mods(batch, length, width, rate):
    q = torch.empty(batch, length, 16, 64, dtype=torch.bfloat16, device="meta")
    table, rows = torch.empty(16, length, device="meta"), -(-length // 128)
    lists = (torch.empty(batch, 1, rows, *last, dtype=torch.int32, device="meta") for last in ((), (rows,)))
    mask = BlockMask.from_kv_blocks(
        *lists, mask_mod=lambda b, h, i, j: (i // width == j // width) & (j < length - 3),
        seq_lengths=(length, length), compute_q_blocks=False,
    )  # fmt: skip
    call = call_of(
        q, q, q, False, mask=mask, score_mod=lambda s, b, h, i, j: s * rate + table[h, j] * (i % width)
    )
    launches = planned_launches(call, TARGETS["sm_100"]) + backward.planned_launches(call, TARGETS["sm_100"])
    return {launch.variant() for launch in launches}


def check_variants_with_mods():
    from anyhead._runtime.parallel import _Pickler

    first = variants_with_mods(2, 4096, 96, 0.5)
    assert first == variants_with_mods(1, 9001, 7, 0.25) == variants_with_mods(5, 3333, 64, 1.5)
    scoring = next(x for variant in first for x in variant.arguments if hasattr(x, "softcap"))
    _Pickler(saved := io.BytesIO()).dump(scoring)  # as for a process that compiles it
    assert pickle.loads(saved.getvalue()).mod.cache_key == scoring.mod.cache_key


def test_a_functions_new_lengths_batches_and_numbers_compile_nothing():
    in_a_fresh_process("import test_variants as t; t.check_variants_with_mods()")


def test_the_disk_cache_holds_whatever_the_order_of_use():
    script = """
from anyhead._runtime.compiler import Launch
from anyhead._kernels.fwd_decode.kernel import fwd_decode as decoding
from anyhead._kernels.fwd_sm90.kernel import fwd_sm90 as hopper
from anyhead._kernels.fwd_latent_sm90.kernel import fwd_latent_sm90 as latent
from anyhead._kernels.small.summarize_mask import summarize_blocks
from anyhead._kernels.fwd_portable.kernel import fwd_portable as mma
from anyhead._kernels.common.combine import combine_splits
kernels = [latent, decoding, hopper, mma, summarize_blocks, combine_splits][::{}]
variants = [Launch(kernel, 1, (None,) * len(kernel.params)).variant() for kernel in kernels]
print(sorted(variant.kernel.cache_key for variant in set(variants)))
"""
    assert in_a_fresh_process(script.format(1)) == in_a_fresh_process(script.format(-1))
