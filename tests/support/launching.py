"""First calls and replays hand the driver what Triton's own launcher would: python launching.py FOLDER

It runs in a process of its own, since the interpreter and the compiler cannot share one.
"""

import gc
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import stand_in_gpu
import torch
from inputs import ints, paged, qkv

import anyhead
from anyhead import attention, scaled_dot_product_attention, varlen_attention
from anyhead._api.dispatch import forward, replay
from anyhead._planning import planner
from anyhead._runtime import launcher
from anyhead._runtime.compiler import compile_variant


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
    known = addresses_in((arguments, options, results))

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


def through_triton(launches, device, addresses):
    for launch in launches:
        binary = compile_variant(launch.variant(), stand_in_gpu.H100)
        descriptors = [x for x in launch.arguments if hasattr(x, "block_shape")]
        for descriptor, encoding in zip(descriptors, binary.metadata.tensordesc_meta or [], strict=True):
            for axis, size in enumerate(descriptor.base.box):  # Triton does not know these
                encoding["block_size"][axis] = size or encoding["block_size"][axis]
        binary[launch.programs, 1, 1](*launch.arguments)


def main(folder):
    stand_in_gpu.install(folder)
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
