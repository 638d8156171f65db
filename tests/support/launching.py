"""First calls and replays hand the driver what Triton's own launcher would: python launching.py FOLDER

It runs in a process of its own, since the interpreter and the compiler cannot share one.
"""

import ctypes
import gc
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import stand_in_gpu
import torch
from bounds import poisoned_allocations
from inputs import ints, paged, qkv
from torch.nn.attention.flex_attention import create_block_mask

import anyhead
from anyhead import attention, scaled_dot_product_attention, varlen_attention
from anyhead._api.dispatch import forward, replay
from anyhead._planning import planner
from anyhead._runtime import compat, launcher, tma
from anyhead._runtime.compiler import compile_variant

BIAS = torch.randn(8, 400)


def cases():
    """(function, arguments, options, whether a repeat needs no planning). Many differ in one respect."""
    q, k, v = qkv("cpu", 200, 200, 72, batch=2)
    numbers = {"kv_lens": ints("cpu", [3, 4]), "q_offset": ints("cpu", [1, 2]), "sinks": torch.randn(2)}
    yield attention, (q, q, q.clone()), {}, True
    yield attention, (q, k, v), {}, True
    yield attention, (q, k, v), {"scale": 0.5}, True
    yield attention, (q, k, v.transpose(1, 2).contiguous().transpose(1, 2)), {}, True
    yield attention, (q, k, v), {"causal": True, "return_lse": True, **numbers}, True
    yield attention, (q, k, v), {"sinks": torch.randn(2).half()}, False
    yield varlen_attention, (q[0], k[0], v[0], ints("cpu", [0, 9, 200])), {"window": (3, 4)}, True
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    yield scaled_dot_product_attention, (q, k, v), {}, True
    yield scaled_dot_product_attention, (q.contiguous(), k.contiguous(), v.contiguous()), {}, True
    yield scaled_dot_product_attention, (q.contiguous(), k, v), {}, True  # its result is then copied

    q, k, v = qkv("cpu", 1, 2000, 32, heads=8, kv_heads=2)
    yield attention, (q, k, k), {}, True
    yield attention, (q, k, v), {"score_mod": lambda s, b, h, i, j: s * 0.5 + BIAS[h, j // 7]}, True
    yield attention, (q, k, v), {}, True
    yield attention, (q, k, torch.empty(v.numel() + 1, dtype=v.dtype)[1:].view(v.shape)), {}, True
    yield attention, (q, *paged((k, v), 16, "q8_0")), {"mask": torch.zeros(2000).half()}, True
    yield attention, (q, *paged((k, v), 16)), {"out": torch.empty_like(q)}, True


def addresses_in(value):
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    if isinstance(value, anyhead.Paged | anyhead.Quantized):
        value = vars(value)
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [address for member in members for address in addresses_in(member)]


def observe(function, arguments, options):
    """The launches, with each address as its place among the tensors; and the results' layout."""
    stand_in_gpu.launches.clear()
    results = function(*arguments, **options)
    known = addresses_in((arguments, options, results, BIAS))

    def named(word):
        if not 2**32 < word < 2**48:
            return word
        lead = next(
            (rows * size for rows in (64, 128) for size in (144, 288) if word + rows * size in known), 0
        )
        if word not in known and not lead:
            assert word % 16 == 0
            known.append(word)
        return (known.index(word), 0) if word in known else (known.index(word + lead), lead)

    seen = [(*launch, [*map(named, words)]) for *launch, words in stand_in_gpu.launches]
    return seen, [
        (x.shape, x.stride(), x.dtype) for x in (results if isinstance(results, tuple) else [results])
    ]


def through_triton(launches, device, addresses, subject=""):
    for launch in launches:
        binary = compile_variant(launch.variant(), stand_in_gpu.H100)
        descriptors = [x for x in launch.arguments if hasattr(x, "block_shape")]
        for descriptor, encoding in zip(descriptors, binary.metadata.tensordesc_meta or [], strict=True):
            for axis, size in enumerate(descriptor.base.box):  # Triton does not know these
                encoding["block_size"][axis] = size or encoding["block_size"][axis]
        binary[launch.programs, 1, 1](*launch.arguments)


def check_backward_replays():
    """Each address lies at the same place of an array like the first call's, and zeros stay zeros."""
    seen, arrays = [], []

    def keep(launches, *others, usual=launcher.run):
        arrays[:] = [x for launch in launches for x in (*launch.scratch, *launch.cleared) if x.numel()]
        return usual(launches, *others)

    def note(*values):
        pointers = [x for x in values if type(x) is int and x > 2**32]
        seen.extend((x, ctypes.string_at(x, 4) == bytes(4)) for x in pointers)

    def observed(q, k, v, **options):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = attention(*leaves, **options)
        seen.clear()
        torch.autograd.grad(out, leaves, torch.ones_like(out))
        return [x for x, _ in seen], [is_zero for _, is_zero in seen]

    def spacing(addresses, indices):
        return [addresses[i] - addresses[indices[0]] for i in indices]

    uncompiled = compat.Loaded(None, [None] * 99, False)
    padding, chosen = torch.ones(400, dtype=torch.bool), torch.ones(1, 1, 8, dtype=torch.int32)
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 400, 400, "cpu")
    learnt = torch.ones(400, requires_grad=True)
    with (
        patch.object(launcher, "_loaded", return_value=uncompiled),
        patch.object(compat, "entry_of", return_value=compat.Entry(note, [None], 0, False)),
        patch.object(tma, "encoder", return_value=str),
        poisoned_allocations(),
    ):
        for family, dim, options in [
            ("hopper", 64, {"causal": True}),
            ("hopper", 64, {"kv_lens": ints("cpu", [300])}),
            ("hopper", 64, {"mask": torch.ones(400, 400).half().requires_grad_(), "dropout": 0.1}),
            ("hopper", 256, {"mask": padding}),
            ("mma", 64, {"mask": padding}),
            ("mma", 64, {"kv_indices": chosen}),
            ("hopper", 64, {"mask": blocks, "score_mod": lambda s, b, h, i, j: s + learnt[i - j]}),
        ]:
            tensors = qkv("cpu", 400, 400, dim, heads=2, kv_heads=1)
            with anyhead.use_kernel(family), patch.object(launcher, "run", wraps=keep) as run:
                first, zeros = observed(*tensors, **options)
                # Where Q, K and V are copied, it is the third call that records the launches.
                for _ in range(2 * ("mask" in options and (family, dim) != ("hopper", 64))):
                    first, zeros = observed(*tensors, **options)
                run.reset_mock()
                again, zeros_again = observed(*tensors, **options)
            assert not run.called and zeros == zeros_again and any(zeros) and arrays
            assert [*map(first.index, first)] == [*map(again.index, again)]
            starts = []
            for x in arrays:
                if within := [i for i, address in enumerate(first) if 0 <= address - x.data_ptr() < x.nbytes]:
                    assert spacing(first, within) == spacing(again, within)
                    starts.append((again[within[0]] - first[within[0]] + x.data_ptr(), x.nbytes))
            assert all(a + size <= b for (a, size), (b, _) in pairwise(sorted(starts)))


def main(folder):
    stand_in_gpu.install(folder)
    check_backward_replays()
    replay._seen.clear()
    dense = [case[1] for case in cases() if case[0] is attention]
    assert {anyhead.explain(*tensors).family for tensors in dense} == {"hopper", "mma"}
    with patch.object(launcher, "run", through_triton):
        expected = [observe(*case[:3]) for case in cases()]
    assert all(launches for launches, _ in expected) and not any(replay._seen.values())
    replay._seen.clear()

    first, second = list(cases()), list(cases())  # kept, so that the replays get other addresses
    assert [observe(*case[:3]) for case in first + second] == expected * 2
    for case, wanted in zip(cases(), expected, strict=True):
        with patch.object(forward, "plan_for", wraps=forward.plan_for) as planning:
            assert observe(*case[:3]) == wanted
        assert planning.called != case[3]

    q, k, v = first[1][1]
    with anyhead.use_kernel("turing"), patch.object(launcher, "run", return_value=None) as run:
        attention(q, k, v)
    with anyhead.batch_invariant(), patch.object(launcher, "run", return_value=None) as run_invariant:
        attention(q, k, v)
    planner.reread_tables()
    with patch.object(launcher, "run", return_value=None) as run_again:
        attention(q, k, v)
    assert run.called and run_invariant.called and run_again.called

    attention(q, k, v, scale=1.0)
    with pytest.raises(TypeError, match="scale=True"):
        attention(q, k, v, scale=True)
    with torch.no_grad():
        attention(q.requires_grad_(), k, v)
    assert all(attention(q, k, v).requires_grad for _ in range(2))


if __name__ == "__main__":
    gc.freeze()
    main(Path(sys.argv[1]))
