"""Attention written plainly from its definition. It shares no code with the library."""

import math
from functools import partial

import torch
from score_options import DEFINITIONS

import anyhead

# Added to twice the plain computation's error. In 16 bits it is one rounding of the result. In fp32 a logit's
# error is larger, and passes into the probabilities as it is. The tests' logits reach 8 to 16, where one
# rounding is 2^-21, and a logit has four: in the dot product, the scale, the shift and the exponential.
FLOOR = {torch.float16: 2**-11, torch.bfloat16: 2**-8, torch.float32: 2**-19, torch.float64: 2**-45}


def reference(
    q, k, v, dtype=torch.float64, product_dtype=None, *, scale=None, causal=False, window=None,
    q_offset=None, mask=None, sinks=None, kv_lens=None, kv_indices=None, survival=1, score_mod=None,
    **score_options,
):  # fmt: skip
    """(out, lse), with the operands and the weights held in `dtype`, and by default the products too."""
    (k, k_exists), (v, v_exists) = as_dense(k), as_dense(v)
    batch, q_len, heads, head_dim = q.shape
    kv_len, device, wide = k.shape[1], q.device, torch.promote_types(dtype, torch.float32)
    lengths = (
        torch.full((batch,), kv_len, device=device) if kv_lens is None else kv_lens.long().clamp(0, kv_len)
    )
    offsets = lengths - q_len if q_offset is None else torch.as_tensor(q_offset, device=device).expand(batch)
    key = torch.arange(kv_len, device=device)
    ahead = key - (offsets[:, None, None, None] + torch.arange(q_len, device=device)[:, None])

    repeats = ((key < lengths[:, None]) & k_exists & v_exists)[:, None, None].expand_as(ahead).long()
    if kv_indices is not None:
        repeats = repeats * (kv_indices[..., None] == key).sum(2)[:, None]
    in_use = (repeats > 0).any(2)[:, 0, :, None, None]
    left, right = window or (None, None)
    if causal is not False:
        repeats = repeats * ((ahead <= 0) | ~torch.as_tensor(causal, device=device).bool().view(-1, 1, 1, 1))
    if left is not None:
        repeats = repeats * (ahead >= -left)
    if right is not None:
        repeats = repeats * (ahead <= right)

    k, v = (x.where(in_use, 0).to(dtype).repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    q, k = (x.to(product_dtype or dtype).contiguous() for x in (q, k))  # cuBLAS has 32-bit strides
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).to(wide)
    scores = scores * (head_dim**-0.5 if scale is None else scale)
    assert score_options.keys() <= DEFINITIONS.keys(), score_options
    numbers = [torch.arange(count, device=device)[:, None, None] for count in (batch, heads)]
    indices = (numbers[0][:, None], numbers[1], key[:1] - ahead[..., :1], key)
    for name, definition in DEFINITIONS.items():
        if score_options.get(name) is not None:
            scores = definition(scores, score_options[name], ahead)
        if name == "softcap" and score_mod is not None:
            scores = score_mod(scores, *indices).to(wide).expand_as(scores)
    if hasattr(mask, "mask_mod"):
        mask = mask.mask_mod(*indices)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(wide)
    scores = (scores + repeats.to(wide).log()).where(repeats > 0, -math.inf)
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(wide)
    scores = torch.cat([scores, sink[:, None, None].expand(batch, heads, q_len, 1)], -1)
    sees_some = scores.amax(-1, keepdim=True) != -math.inf
    scores = scores.where(sees_some, 0)  # or the gradients would be NaN
    weights = scores.softmax(-1).where(sees_some, 0)[..., :-1] * survival
    lse = scores.logsumexp(-1).where(sees_some[..., 0], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(dtype), v), lse


def as_dense(x):
    """(values in float64, which keys exist)."""
    if isinstance(x, anyhead.Paged):
        pages = as_dense(x.pages)[0]
        exists = (x.table >= 0) & (x.table < len(pages))
        return pages[x.table.where(exists, 0)].flatten(1, 2), exists.repeat_interleave(pages.shape[1], 1)
    return (x.dequantize() if isinstance(x, anyhead.Quantized) else x).double(), True


def assert_right(out, lse, q, k, v, **options):
    """The error against float64 is at most twice that of plain PyTorch in q's dtype, plus a floor."""
    exact, exact_lse = reference(q, k, v, **options)
    plain = reference(q, k, v, q.dtype, **options)[0]
    assert out.shape == exact.shape
    assert out.dtype == q.dtype
    if not exact.numel():
        return
    assert plain.isfinite().all(), "the plain computation overflowed, so it gives no bound"
    error, plain_error = (out - exact).abs().max(), (plain - exact).abs().max()
    assert error <= 2 * plain_error + FLOOR[q.dtype] * exact.abs().max(), f"{error=}, {plain_error=}"
    if lse is not None:
        plain_lse = reference(q, k, v, q.dtype, lse.dtype, **options)[1]  # lse has more precision than q
        empty = exact_lse == -math.inf
        assert lse.dtype == torch.promote_types(q.dtype, torch.float32)
        assert torch.equal(lse == -math.inf, empty)
        assert not out[empty.mT].any()
        error, plain_error = ((x - exact_lse).where(~empty, 0).abs().max() for x in (lse, plain_lse))
        floor = FLOOR[lse.dtype] * (1 + exact_lse.where(~empty, 0).abs().max())
        assert error <= 2 * plain_error + floor, f"lse: {error=}, {plain_error=}"


def check(q, k, v, **options):
    out, lse = anyhead.attention(q, k, v, return_lse=True, **options)
    assert_right(out, lse, q, k, v, **options)
    if q.is_cuda:  # the second call is a replay
        again, lse_again = anyhead.attention(q, k, v, return_lse=True, **options)
        assert torch.equal(again, out) and torch.equal(lse_again, lse)
    elif not options and anyhead.explain(q, k, v).family == "cpu":  # without lse it takes another path
        assert_right(anyhead.attention(q, k, v), None, q, k, v)
    return out


def gradients(function, leaves, upstream, dtype=None):
    """`function` takes the leaves by name and gives (out, lse). A leaf that it does not use gets zeros."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    results = function(**leaves)[: len(upstream)]
    upstream = [given.to(result.dtype) for given, result in zip(upstream, results, strict=True)]
    return dict(zip(leaves, torch.autograd.grad(results, [*leaves.values()], upstream), strict=True))


def assert_gradients_right(ours, plainly, leaves, upstream):
    """`plainly` takes a dtype as well. The bound is that of `assert_right`."""
    dtype = leaves["q"].dtype
    found = gradients(ours, leaves, upstream)
    upstream = [given.contiguous() for given in upstream]
    exact = gradients(partial(plainly, dtype=torch.float64), leaves, upstream, torch.float64)
    plain = gradients(partial(plainly, dtype=dtype), leaves, upstream)
    for name, leaf in leaves.items():
        assert (found[name].shape, found[name].dtype) == (leaf.shape, leaf.dtype)
        if leaf.numel():
            assert plain[name].isfinite().all(), "the plain computation overflowed, so it gives no bound"
            error, plain_error = ((x[name] - exact[name]).abs().max() for x in (found, plain))
            bound = 2 * plain_error + FLOOR[dtype] * exact[name].abs().max()
            assert error <= bound, f"{name}: {error=}, {plain_error=}"
    return found


def check_gradients(q, k, v, upstream=None, **options):
    """Through the result and lse, to Q, K, V, the sinks, the slopes and an additive mask."""
    leaves = {"q": q, "k": k, "v": v}
    for name in ("mask", "sinks", "alibi_slopes"):
        is_refused = name == "mask" and "kv_indices" in options
        if torch.is_tensor(options.get(name)) and options[name].is_floating_point() and not is_refused:
            leaves[name] = options.pop(name)
    if upstream is None:
        upstream = [torch.randn(*q.shape[:3], v.shape[3]).to(q), torch.randn(q.shape[:3]).to(q.device).mT]
    ours = partial(anyhead.attention, return_lse=True, **options)
    return assert_gradients_right(ours, partial(reference, **options), leaves, upstream)


def assert_replays_alike(q, k, v, **options):
    """The calls stand back to back, so that each overlaps the last and finds its scratch space."""
    out = check(q, k, v, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        again = [anyhead.attention(q, k, v, **options) for _ in range(10)]
    for _ in range(20):
        for result in again:
            result.zero_()
        graph.replay()
        assert all(torch.equal(result, out) for result in again)
