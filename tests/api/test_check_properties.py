"""Any sizes and values either give the right result, or a refusal that names an argument and a fix."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import qkv
from reference import check

import anyhead

BATCH, Q_LEN, HEADS, KV_LEN = 2, 3, 4, 5
shapes = st.lists(st.integers(0, 5), max_size=5).map(tuple)
numbers = st.integers(-3, 9) | st.integers() | st.floats() | st.booleans()


def assert_refused(names, *inputs, **options):
    with pytest.raises((TypeError, ValueError)) as refusal:
        anyhead.attention(*inputs, **options)
    assert re.match(rf"(?s)({'|'.join(names)})\b.*; ", str(refusal.value))


def assert_taken_only_if(is_valid, **option):
    inputs = qkv("cpu", Q_LEN, KV_LEN, 8, batch=BATCH, heads=HEADS, kv_heads=2, dtype=torch.float64)
    if is_valid:
        check(*inputs, **option)
    else:
        assert_refused(option, *inputs, **option)


@given(st.sampled_from("qkv"), st.integers(0, 3), st.integers(0, 9))
def test_one_size_of_q_k_or_v(name, axis, size):
    sizes = {"q": [BATCH, Q_LEN, HEADS, 8], "k": [BATCH, KV_LEN, 2, 8], "v": [BATCH, KV_LEN, 2, 8]}
    sizes[name][axis] = size
    q, k, v = sizes.values()
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in (q, k, v)]
    if q[0] == k[0] and k[:3] == v[:3] and q[3] == k[3] and v[3] and q[2] % k[2] == 0:
        assert anyhead.attention(*inputs).shape == (*q[:3], v[3])
    else:
        assert_refused("qkv", *inputs)


@given(shapes | st.tuples(*(st.sampled_from([1, n]) for n in (BATCH, HEADS, Q_LEN, KV_LEN))))
def test_a_masks_shape(shape):
    full = (BATCH, HEADS, Q_LEN, KV_LEN)
    fits = len(shape) <= 4 and all(
        size in (1, wanted) for size, wanted in zip(shape[::-1], full[::-1], strict=False)
    )
    assert_taken_only_if(fits, mask=torch.randn(shape, dtype=torch.float64))


@given(st.sampled_from(["sinks", "alibi_slopes"]), shapes | st.sampled_from([(HEADS,), (BATCH, HEADS)]))
def test_the_shape_of_a_number_for_each_head(name, shape):
    fits = shape == (HEADS,) or (shape == (BATCH, HEADS) and name != "sinks")
    assert_taken_only_if(fits, **{name: torch.rand(shape, dtype=torch.float64)})


@given(
    st.lists(st.integers(-1, KV_LEN + 1), min_size=1, max_size=3),
    st.sampled_from([torch.int32, torch.int32, torch.int64]),
)
def test_kv_lens(lengths, dtype):
    fits = dtype == torch.int32 and len(lengths) == BATCH and all(0 <= n <= KV_LEN for n in lengths)
    assert_taken_only_if(fits, kv_lens=torch.tensor(lengths, dtype=dtype))


@given(st.lists(st.none() | numbers, max_size=3) | st.tuples(st.integers(0, 5), st.integers(0, 5)))
def test_a_window(sides):
    fits = len(sides) == 2 and all(side is None or (type(side) is int and side >= 0) for side in sides)
    if fits:  # the reference counts in 64 bits
        sides = [side and min(side, 2**62) for side in sides]
    assert_taken_only_if(fits, window=sides)


@given(numbers)
def test_a_softcap(cap):
    assert_taken_only_if(
        type(cap) is not bool and 1e-20 <= cap <= torch.finfo().max,
        softcap=cap if type(cap) is not int else float(cap),
    )
