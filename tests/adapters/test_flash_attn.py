"""flash-attn's functions."""

import math
from inspect import signature

import pytest
import torch
from inputs import ints, paged, qkv
from machine import DEVICE
from reference import assert_right

import anyhead
from anyhead import flash_attn
from anyhead.flash_attn import flash_attn_with_kvcache

SCORING = "softmax_scale causal window_size softcap"
TAIL = f"dropout_p {SCORING} alibi_slopes deterministic return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


def test_argument_names_and_order():
    assert {
        name: " ".join(signature(getattr(flash_attn, name)).parameters) for name in flash_attn.__all__
    } == {
        "flash_attn_func": f"q k v {TAIL}",
        "flash_attn_kvpacked_func": f"q kv {TAIL}",
        "flash_attn_qkvpacked_func": f"qkv {TAIL}",
        "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table",
        "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
        "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
        f"cache_batch_idx cache_leftpad block_table {SCORING} rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
    }


def test_the_defaults_and_the_last_query_on_the_last_key():
    q, k, v = qkv(DEVICE, 3, 20, heads=4, kv_heads=2)
    assert_right(flash_attn.flash_attn_func(q, k, v), None, q, k, v)
    assert_right(flash_attn.flash_attn_func(q, k, v, causal=True), None, q, k, v, causal=True)
    assert_right(flash_attn.flash_attn_func(q, k, v, window_size=(-1, 1)), None, q, k, v, window=(None, 1))


@pytest.mark.parametrize("packed", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_every_form_passes_every_option_on(varlen, packed):
    q, k, v = qkv(DEVICE, 9, 9, batch=2)
    slopes, starts = torch.rand(2, device=DEVICE), ints(DEVICE, [0, 9, 18])
    tensors = {
        "": [q, k, v],
        "kvpacked_": [q, torch.stack([k, v], 2)],
        "qkvpacked_": [torch.stack([q, k, v], 2)],
    }[packed]
    if varlen:
        lengths = [starts, 9] if packed == "qkvpacked_" else [starts, starts, 9, starts.diff().max()]
        tensors = [x.flatten(0, 1) for x in tensors] + lengths
    function = getattr(flash_attn, f"flash_attn_{varlen}{packed}func")
    out, lse, probabilities = function(*tensors, 0.0, 0.2, True, (4, -1), 5.0, slopes, True, True)
    if varlen:
        out, lse = out.view(q.shape), lse.view(2, 2, 9).transpose(0, 1)
    assert_right(
        out, lse, q, k, v, scale=0.2, causal=True, window=(4, None), softcap=5.0, alibi_slopes=slopes
    )
    assert not probabilities.numel()
    assert not torch.equal(function(*tensors, 0.1), function(*tensors, 0.1))
    with pytest.raises(NotImplementedError, match=r"return_attn_probs=True with dropout_p=0\.1"):
        function(*tensors, 0.1, return_attn_probs=True)
    leaves = [
        x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in tensors
    ]
    function(*leaves).square().sum().backward()
    assert all(x.grad.any() for x in leaves if getattr(x, "requires_grad", False))


def test_packed_queries_over_a_block_table():
    q, k, v = qkv(DEVICE, 3, 40, batch=2)
    keys, values = paged((k, v), 16)
    starts = ints(DEVICE, [0, 3, 6]), ints(DEVICE, [0, 40, 47])
    out = flash_attn.flash_attn_varlen_func(
        q.flatten(0, 1), keys.pages, values.pages, *starts, 3, 40, causal=True, block_table=keys.table
    )
    assert_right(out.view(q.shape), None, q, k, v, causal=True, kv_lens=ints(DEVICE, [40, 7]))


def turned(x, first_positions, step, angles, interleaved):
    """Rotary embedding as a product of complex numbers."""
    x, half = x.double().clone(), angles.shape[1]
    real = torch.arange(half) * 2 if interleaved else torch.arange(half)
    imaginary = real + (1 if interleaved else half)
    for batch, first in enumerate(first_positions):
        for token in range(x.shape[1]):
            row = x[batch, token]
            z = torch.complex(row[:, real], row[:, imaginary]) * (1j * angles[first + step * token]).exp()
            row[:, real], row[:, imaginary] = z.real, z.imag
    return x


@pytest.mark.parametrize("layout", ["plain", "batch index", "pages", "left padding"])
@pytest.mark.parametrize(
    ("rotary", "causal"), [(None, True), ("interleaved", True), ("halves", True), ("halves", False)]
)
def test_appending_to_a_cache(planned_device, layout, rotary, causal):
    q, k, v = qkv(planned_device, 3, 3, 40, batch=2, heads=4, kv_heads=2)
    _, old_k, old_v = qkv(planned_device, 1, 32, 40, batch=2)
    lengths, given, hidden = [29, 14], {}, {}
    old_k[1, 14:] = old_v[1, 14:] = math.nan
    caches, read = [old_k.clone(), old_v.clone()], lambda cache: cache
    if layout == "batch index":
        caches = [torch.stack([x[1], x[0] * math.nan, x[0]]) for x in caches]
        given["cache_batch_idx"], read = ints(planned_device, [2, 0]), lambda cache: cache[[2, 0]]
    elif layout == "pages":
        pools = paged(caches, 16)
        caches, given["block_table"] = [pool.pages for pool in pools], pools[0].table
        read = lambda cache: cache[pools[0].table].flatten(1, 2)  # noqa: E731
    elif layout == "left padding":
        given["cache_leftpad"] = ints(planned_device, [5, 0])
        hidden["mask"] = torch.ones(2, 1, 1, 32, dtype=torch.bool, device=planned_device)
        hidden["mask"][0, ..., :5] = False
    seen_q, seen_k = q, k
    if rotary:
        angles = torch.randn(32, 16, dtype=torch.float64, device=planned_device)
        given |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
        given["rotary_interleaved"] = interleaved = rotary == "interleaved"
        seen_q = turned(q, lengths, causal, angles, interleaved).half()
        seen_k = turned(k, lengths, 1, angles, interleaved).half()

    out = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ints(planned_device, lengths), causal=causal, **given
    )
    for batch, length in enumerate(lengths):
        old_k[batch, length : length + 3], old_v[batch, length : length + 3] = seen_k[batch], v[batch]
    torch.testing.assert_close([read(cache) for cache in caches], [old_k, old_v], equal_nan=True)
    assert_right(
        out, None, seen_q, old_k, old_v, causal=causal, kv_lens=ints(planned_device, lengths) + 3, **hidden
    )


@pytest.mark.parametrize("length", [None, 7])
def test_reading_a_cache(length):
    q, k, v = qkv(DEVICE, 2, 20, batch=2)
    spare = [torch.cat([x, x * math.nan]) for x in (k, v)]
    out, lse = flash_attn_with_kvcache(q, *spare, cache_seqlens=length, causal=True, return_softmax_lse=True)
    assert_right(out, lse, q, k[:, :length], v[:, :length], causal=True)


def overflowing_step(device, layout, count):
    """Sequence 0 has no room for its new tokens, and sequence 1 has just enough."""
    q, k, v = qkv(device, count, count, 16, batch=2)
    caches, lengths, given = qkv(device, 1, 8, 16, batch=2)[1:], [9 - count, 8 - count], {}
    whole = [torch.cat([old[1:, :-count], new[1:]], 1) for old, new in zip(caches, (k, v), strict=True)]
    if layout == "negative":
        lengths[0] = -1
    elif layout == "no entry":
        lengths[0], given["cache_batch_idx"] = 0, ints(device, [2, 1])
    elif "page" in layout:
        caches = [x.view(4, 4, 2, 16) for x in caches]
        given["block_table"] = ints(device, [[0, -1 if layout == "no page" else 1], [2, 3]])
        lengths[0] -= 4 * (layout == "no page")
    return (q, *caches, k, v), given | {"cache_seqlens": ints(device, lengths), "causal": True}, whole


OVERFLOWS = {
    **dict.fromkeys(["plain", "pages", "negative"], "cache_seqlens has"),
    "no page": r"block_table has .* for sequence 0",
    "no entry": r"cache_batch_idx has .* for sequence 0",
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("layout", OVERFLOWS)
def test_tokens_with_no_room_raise_or_give_nan(general_device, layout, count):
    tensors, options, whole = overflowing_step(general_device, layout, count)
    before = [cache.clone() for cache in tensors[1:3]]
    if anyhead.explain(tensors[0], *tensors[3:]).family == "cpu":
        with pytest.raises(ValueError, match=OVERFLOWS[layout]):
            flash_attn_with_kvcache(*tensors, **options)
    else:
        out, lse = flash_attn_with_kvcache(*tensors, **options, return_softmax_lse=True)
        assert out[0].isnan().all() and lse[0].isnan().all()
        assert_right(out[1:], lse[1:], tensors[0][1:], *whole, causal=True)
        for cache, expected in zip(before, whole, strict=True):
            cache.view(2, 8, 2, 16)[1:] = expected
    assert all(map(torch.equal, tensors[1:3], before))


@pytest.mark.parametrize("layout", ["plain", "no page"])
def test_a_compiled_step_with_no_room_gives_nan(layout):
    tensors, options, whole = overflowing_step(DEVICE, layout, 1)
    out = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)(*tensors, **options)
    assert out[0].isnan().all()
    assert_right(out[1:], None, tensors[0][1:], *whole)


@pytest.mark.parametrize("layout", ["plain", "pages"])
def test_a_graph_that_is_replayed_past_the_end_gives_nan(cuda, layout):
    tensors, options, _ = overflowing_step(cuda, layout, 1)
    options["cache_seqlens"] -= 1
    flash_attn_with_kvcache(*tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(*tensors, **options)
    for lost in ([False, False], [True, False], [True, True]):
        graph.replay()
        assert out.isnan().flatten(1).all(1).tolist() == out.isnan().flatten(1).any(1).tolist() == lost
        options["cache_seqlens"] += 1


@pytest.mark.parametrize(("length", "count"), [(8, 1), (6, 3), (9, 0), ([0], 9)], ids=str)
def test_an_overflow_that_the_host_knows_of_raises(general_device, length, count):
    q, k, v = qkv(general_device, 1, count, 16)
    caches = torch.zeros(2, 1, 8, 2, 16).to(q)
    length = length if isinstance(length, int) else ints(q.device, length)
    with pytest.raises(ValueError, match=r"has .* 8; .*longer cache"):
        flash_attn_with_kvcache(q, *caches, *(k, v) if count else (), cache_seqlens=length)
    assert not caches.any()


def test_left_padding_is_never_read():
    q, k, v = qkv(DEVICE, 2, 20)
    k[:, :5] = v[:, :5] = math.nan
    out = flash_attn_with_kvcache(q, k, v, cache_leftpad=ints(DEVICE, [5]), causal=True)
    assert_right(out, None, q, k[:, 5:], v[:, 5:], causal=True)


def test_rotary_embedding_under_autocast_to_another_dtype():
    def step():
        caches = torch.zeros(2, 1, 4, 2, 8, dtype=q.dtype, device=DEVICE)
        flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), cache_seqlens=1)
        return caches

    (q, k, v), angles = qkv(DEVICE, 2, 2, 8), torch.randn(4, 2, device=DEVICE)
    assert torch.equal(torch.autocast(DEVICE, torch.bfloat16)(step)(), step())


def test_a_refused_gradient_leaves_the_caches_as_they_were():
    new, caches = torch.ones(2, 1, 2, 8), torch.zeros(2, 2, 4, 2, 8)
    q, table = new.clone().requires_grad_(), ints("cpu", [[0], [1]])
    with pytest.raises(NotImplementedError, match="gradient"):
        flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=1, block_table=table)
    assert not caches.any()


def test_a_refusal_leaves_the_generator_as_it_was():
    x, before = torch.ones(1, 3, 2, 8), torch.get_rng_state()
    with pytest.raises((TypeError, ValueError), match="deterministic"):
        flash_attn.flash_attn_func(x, x, x, 0.1, deterministic="yes")
    with pytest.raises(ValueError, match="alibi_slopes"):
        flash_attn.flash_attn_func(x, x, x, 0.1, alibi_slopes=torch.ones(5))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"v": None}, "v is None"),
        ({"v": torch.ones(2, 1, 2, 9)}, r"has shape \(2, 2, 9\)"),
        ({"k": torch.ones(3, 1, 2, 8)}, r"k has shape \(3, 1, 2, 8\)"),
        ({"alibi_slopes": torch.ones(5)}, r"alibi_slopes has shape \(5,\)"),
        ({"softcap": float("nan")}, "softcap=nan"),
        ({"window_size": 4}, "window_size=4"),
        ({"rotary_cos": torch.ones(4, 4)}, "rotary_sin is a NoneType"),
        ({"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}, r"rotary_cos has shape \(3, 4\)"),
        ({"cache_leftpad": ints("cpu", [1])}, r"cache_leftpad has shape \(1,\)"),
        ({"cache_batch_idx": ints("cpu", [0, 1]), "block_table": ints("cpu", [[0], [1]])}, "cache_batch_idx"),
    ],
)
def test_a_refusal_leaves_the_caches_as_they_were(change, message):
    new, caches = torch.ones(2, 1, 2, 8), torch.zeros(2, 2, 4, 2, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(new, *caches, **{"k": new, "v": new, "cache_seqlens": 1} | change)
    assert not caches.any()
