"""How a warpgroup holds a product in its registers, and how it starts one."""

from anyhead._kernels.common.arithmetic import clamp, unpaired
from anyhead._kernels.common.layouts import own_and_constant
from anyhead._runtime.gluon import constexpr_function, gl, jit, warpgroup_mma


@constexpr_function
def product_layout(columns: int, depth: int = 16):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, depth])


@jit
def zeros(columns: gl.constexpr):
    return gl.zeros([64, columns], gl.float32, product_layout(columns))


@jit
def zero_parts(edges: gl.constexpr):
    """An accumulator with a part between each two edges."""
    parts = ()
    for i in gl.static_range(len(edges) - 1):
        parts += (zeros(edges[i + 1] - edges[i]),)
    return parts


@jit
def row_numbers(columns: gl.constexpr):
    return gl.arange(0, 64, gl.SliceLayout(1, product_layout(columns)))


@jit
def column_parts(columns: gl.constexpr):
    return own_and_constant(gl.arange(0, columns, gl.SliceLayout(0, product_layout(columns))))


@jit
def _bits_before(column, columns: gl.constexpr):
    """One for each of the thread's own columns that lie before this one."""
    lane = gl.inline_asm_elementwise("mov.b32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    past = clamp(column - (lane & 3) * 2, 0, columns)
    count = (past >> 3) * 2 + gl.minimum(past & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@constexpr_function
def _hiding(count: int) -> str:
    """The operands are a thread's results, its scores, and the bits of each one's row."""
    lines = []
    for row in (0, 2):
        for bit in range(count // 2):
            at = bit // 2 * 4 + row + bit % 2
            lines.append(
                f"and.b32 bit, ${2 * count + row}, {1 << bit}; setp.ne.b32 inside, bit, 0; "
                f"selp.f32 ${at}, ${count + at}, 0fFF800000, inside;"
            )
    return f"{{ .reg .b32 bit; .reg .pred inside; {' '.join(lines)} }}"


@jit
def between_columns(scores, start, end):
    """Hides the others in each row. One instruction tests seven bits, where a comparison tests one column."""
    count: gl.constexpr = scores.shape[1] // 2
    bits = _bits_before(end, scores.shape[1]) & ~_bits_before(start, scores.shape[1])
    operands: gl.constexpr = "=&f," * count + "f," * count + "r," * (count - 1) + "r"
    return gl.inline_asm_elementwise(
        _hiding(count), operands, [scores, bits[:, None]], gl.float32, True, count
    )


@jit
def start_product(left, right):
    """left · rightᵀ, over the chunks of a head. Both are in shared memory."""
    columns: gl.constexpr = right[0].shape[0]
    if right[0].dtype == gl.int8:
        product = gl.zeros([64, columns], gl.int32, product_layout(columns, 32))
    else:
        product = zeros(columns)
    for i in gl.static_range(len(right)):
        product = warpgroup_mma(left[i], right[i].permute([1, 0]), product, use_acc=i > 0, is_async=True)
    return product


@jit
def as_product(x):
    """In fp32, and laid out as all other products are."""
    return gl.convert_layout(x.to(gl.float32), product_layout(x.shape[1]), assert_trivial=True)


@jit
def start_accumulating(acc, words, right):
    """acc + left · right. `left` is packed in registers, and must not change until it ends.

    In 8 bits, `right` is given transposed.
    """
    if right.dtype == gl.float8e4nv:
        acc = gl.convert_layout(acc, product_layout(acc.shape[1], 32), assert_trivial=True)
        fourfold = gl.join(gl.join(words, words), gl.join(words, words)).reshape(64, 4 * words.shape[1])
        spread = gl.convert_layout(fourfold, gl.DotOperandLayout(0, acc.type.layout, 4), assert_trivial=True)
        left = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [spread], right.dtype, True, 4)
        return warpgroup_mma(left, right.permute([1, 0]), acc, is_async=True)
    else:
        layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
        left = gl.convert_layout(unpaired(words, right.dtype), layout, assert_trivial=True)
        return warpgroup_mma(left, right, acc, is_async=True)


@constexpr_function
def _adjacent(count: int, width: int):
    """A product's layout, but with 4 or 8 adjacent columns in each thread in place of 2."""
    lanes = [8, 4] if count == 4 else [8, 16]
    registers = [[0, 2**bit] for bit in range(width.bit_length() - 1) if 2**bit not in lanes] + [[8, 0]]
    threads = [[0, lanes[0]], [0, lanes[1]], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [64, width])


@jit
def for_wide_stores(product):
    """In two steps, since Triton shuffles only for a single swap."""
    if product.shape[1] >= 16:
        product = gl.convert_layout(product, _adjacent(4, product.shape[1]))
    if product.shape[1] >= 32:
        product = gl.convert_layout(product, _adjacent(8, product.shape[1]))
    return product
