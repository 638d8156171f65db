"""Rows of K and V that lie in shared memory as they are stored. Each thread decodes just its own elements."""

from anyhead._kernels.common.arithmetic import unpaired
from anyhead._kernels.common.loaders import BOTH, LOADERS, Units, in_order, word_at
from anyhead._runtime.gluon import constexpr_function, gl, jit


@jit
def _pairs_of_halves(units):
    load: gl.constexpr = "ld.shared.b32 $0, [$2]; ld.shared.b32 $1, [$2 + 32];"
    halves = gl.inline_asm_elementwise(
        load, "=&r,=r,r", [units.block + 4 * units.pair], (gl.uint32, gl.uint32), True, 1
    )
    return in_order(*halves)


@jit
def _pairs_of_bytes(units):
    return in_order(word_at(units, units.pair), word_at(units, 8 + units.pair))


@jit
def _as_high_bytes(pairs):
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x1404;", "=r,r", [pairs], gl.uint32, True, 1)


@jit
def f16(units, dtype: gl.constexpr):
    return unpaired(_pairs_of_halves(units), gl.float16)


@jit
def bf16(units, dtype: gl.constexpr):
    return unpaired(_pairs_of_halves(units), gl.bfloat16)


@jit
def f8_e4m3(units, dtype: gl.constexpr):
    codes = _pairs_of_bytes(units).to(gl.uint16)
    pairs = gl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [codes], gl.uint32, True, 1)
    return unpaired(pairs, gl.float16)


@jit
def f8_e4m3fnuz(units, dtype: gl.constexpr):
    pairs = _as_high_bytes(_pairs_of_bytes(units))
    sizes = pairs >> 1 & 0x3F80 * BOTH
    signs = pairs ^ sizes << 1
    is_nan = signs & ~(sizes + 0x7FFF * BOTH)  # a sign without a size
    return unpaired(sizes | signs | is_nan - (is_nan >> 6), gl.float16) * 128.0


@jit
def f8_e5m2(units, dtype: gl.constexpr):
    return unpaired(_as_high_bytes(_pairs_of_bytes(units)), gl.float16)


# Here the element formats too take `Units`.
STAGED_LOADERS = LOADERS | {
    "f16": f16,
    "bf16": bf16,
    "f8_e4m3": f8_e4m3,
    "f8_e4m3fnuz": f8_e4m3fnuz,
    "f8_e5m2": f8_e5m2,
}


@constexpr_function
def layout_of_keys(layout):
    return gl.SliceLayout(1, gl.SliceLayout(2, layout))


@jit
def key_of(row, heads: gl.constexpr):
    """Where several heads lie side by side, they take turns with 16 rows each."""
    return row // (16 * heads) * 16 + row % 16 if heads > 1 else row


@jit
def decoded(
    start, leads, scales, first_unit,
    layout: gl.constexpr, stored: gl.constexpr, loader: gl.constexpr, dtype: gl.constexpr,
    heads: gl.constexpr = 1,
):  # fmt: skip
    """As (keys, units, 32). `leads` has the bytes before each row in its first line; `scales` may be None."""
    key = gl.arange(0, layout.shape[0], layout_of_keys(layout))[:, None, None]
    unit = gl.arange(0, layout.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    pair = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    unit = gl.minimum(first_unit + unit, (stored.dim - 1) // 32)
    blocks = key // 16 % heads * (stored.dim // stored.block) + unit * 32 // stored.block
    block = start + key_of(key, heads) * stored.pitch + blocks * stored.block_bytes
    if not stored.aligned:
        block += leads[:, None, None]
    units = Units(block, unit * 32 % stored.block // 32, pair, True)
    values = loader(units, gl.float16 if dtype == gl.float16 else gl.float32)
    if scales is not None:
        per_key = gl.convert_layout(scales, layout_of_keys(values.type.layout), assert_trivial=True)
        values = values.to(gl.float32) * per_key[:, None, None]
    return values if values.dtype == dtype else values.to(gl.float32).to(dtype)


@jit
def last_line_of(cache, seqs, kv_heads, layout: gl.constexpr):
    """The address of the last 16-byte line that its tensor touches."""
    if cache.pages is None:
        entries, tokens = seqs.count, seqs.kv_len
    else:
        entries, tokens = cache.pages.count, cache.pages.size
    rows = cache.rows
    last = (entries - 1) * rows.batch_stride + (tokens - 1) * rows.token_stride
    last_row = rows.data + last + (kv_heads - 1) * rows.head_stride
    return last_row.to(gl.int64) + layout.row_bytes - 1 & -16
