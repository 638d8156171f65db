"""The PTX rewriters change only what they expect. test_compile.py shows that each release gives them that."""

import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch
from uuid import uuid4

import pytest
import torch
from inputs import qkv

import anyhead

triton = pytest.importorskip("triton")

from anyhead._runtime.ptx import hook  # noqa: E402
from anyhead._runtime.ptx.barriers import without_spared_barriers  # noqa: E402
from anyhead._runtime.ptx.fences import without_repeated_fences  # noqa: E402
from anyhead._runtime.ptx.narrowing import narrowed  # noqa: E402
from anyhead._runtime.ptx.one_copy import with_one_copy  # noqa: E402
from anyhead._runtime.ptx.operand_copies import without_operand_copies  # noqa: E402
from anyhead._runtime.ptx.selects import with_joined_selects  # noqa: E402
from anyhead._runtime.ptx.sm90 import REWRITTEN  # noqa: E402
from anyhead._runtime.ptx.tma_bursts import in_bursts  # noqa: E402

TWO_CONSUMERS = """
    mov.u32 %r1, %tid.x;
    shr.u32 %r2, %r1, 5;
    @!%p1 bra $L__BB0_1;
    st.shared.v2.b32 [global_smem+64], {0, 50397698};
    barrier.sync 1;
    barrier.sync 1;
    shfl.sync.idx.b32 %r3, %r4, 0, 31, -1; // one of 2 consumers
    bar.sync 0, 128;
    barrier.sync 1;
    bra.uni $L__BB0_6;
$L__BB0_1:
    bra.uni $L__BB0_2;
$L__BB0_2:
    setmaxnreg.dec.sync.aligned.u32 120;
    barrier.sync 1;
    ld.shared.b8 %r5, [%r2+60];
    $L_brx_0: .branchtargets $L__BB0_3, $L__BB0_5, $L__BB0_6;
    brx.idx %r5, $L_brx_0;
$L__BB0_3:
    barrier.sync 1;
    shfl.sync.idx.b32 %r6, %r7, 0, 31, -1; // one of 2 consumers
    bar.sync %r8, 256;
    bar.sync 2, 128;
$L__BB0_4:
    barrier.sync 1;
    bra.uni $L__BB0_2;
$L__BB0_5:
    barrier.sync 1;
    st.shared.b32 [%r9], %r9;
    barrier.sync 1;
    bra.uni $L__BB0_2;
$L__BB0_6:
    ret;
"""
SUMS = ",".join(f"%r{number}" for number in range(100, 116))
SCORES = f"wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {{{SUMS}}}, %rd1, %rd2, %p1, 1, 1, 0, 0;\n"
REQUEST = "// narrow 2 products from 32 to 24\n"


def values_times(weights):
    return (
        f"wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {{{SUMS}}}, {{{weights}}}, %rd3, %p1, 1, 1, 1;\n"
    )


TWO_CHUNKS = "mov.b32 %r2, %r1;\n" + values_times("%r2") + "mov.b32 %r3, %r1;\n" + values_times("%r3")


def test_one_copy_is_left():
    first, shared = with_one_copy(TWO_CONSUMERS).split("$L__BB0_3:")
    assert "shfl" not in first and "bar.sync %own_barrier, 128;" in shared and "bar.sync 2" not in shared
    assert re.search(r"\$L__workers:\s+mov.u32 %r1, %tid.x;.* 256;.*shr.u32 %r2, %r1, 5;", first, re.DOTALL)
    assert re.search(r"\$L__BB0_2: setmaxnreg[^;]+; barrier.sync 1; exit;", first)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("one of 2", "one of 3"),
        ("{0, 50397698}", "{50397698, 0}"),
        ("$L__BB0_3, $L__BB0_5", "$L__BB0_5, $L__BB0_3"),
        ("bar.sync 2, 128;", "bar.sync 3, 128;"),
        ("bar.sync 2, 128;", "st.shared.b32 [%r9], %r9;"),
        ("bar.sync 2, 128;", "mov.u32 %r9, %tid.x;"),
        ("bar.sync 2, 128;", "barrier.sync 1;"),
        ("ld.shared.b8", "ld.shared.b32"),
        ("$L__BB0_1:\n", "$L__BB0_1:\n@%p2 bra $L__BB0_6;\n"),
        ("    st.shared.v2", "@%p2 bra $L__BB0_6;\nst.shared.v2"),
    ],
    ids=[
        "a consumer is missing",
        "the producer has the first warps",
        "the producer is the first partition",
        "another barrier",
        "scratch space",
        "a second read of the thread's number",
        "a third meeting",
        "another table",
        "a branch before the loop",
        "a branch in the set-up",
    ],
)
def test_other_protocols_are_left_alone(old, new):
    other = TWO_CONSUMERS.replace(old, new)
    assert other != TWO_CONSUMERS and with_one_copy(other) == other


def test_only_the_values_product_is_narrowed():
    scores, *values = narrowed(REQUEST + SCORES + values_times("%r1") * 2).splitlines(keepends=True)[1:]
    narrow = values_times("%r1").replace("n32", "n24").replace(",%r112,%r113,%r114,%r115", "")
    assert scores == SCORES and values == [narrow] * 2


@pytest.mark.parametrize(("request_line", "products"), [(REQUEST, 1), (REQUEST, 3), ("", 2)])
def test_another_count_of_products_is_left_alone(request_line, products):
    ptx = request_line + SCORES + values_times("%r1") * products
    assert narrowed(ptx) == ptx


def test_both_chunks_take_the_copies_source():
    assert without_operand_copies(TWO_CHUNKS) == re.sub(r"\{%r[23]\}", "{%r1}", TWO_CHUNKS)


@pytest.mark.parametrize(
    ("between", "after"),
    [
        ("add.s32 %r1, %r4, 1;", ""),
        ("mov.b32 %r1, %r4;", ""),
        ("add.s32 %r2, %r4, 1;", ""),
        ("$L__BB0_1:", ""),
        ("wgmma.wait_group.sync.aligned 0;", ""),
        ("", "add.s32 %r1, %r4, 1;"),  # while the product runs
    ],
)
def test_a_copy_that_may_differ_from_its_source_stays(between, after):
    ptx = f"mov.b32 %r2, %r1;\n{between}\n{values_times('%r2')}{after}"
    assert without_operand_copies(ptx) == ptx


FENCE = "\tfence.proxy.async.shared::cta;\n"
PRODUCT = "\t.loc 1 2 3\n$L__tmp4:\n\tmul.f32 %r1, %r2, %r3;\n\t// a remark\n" + SCORES


def test_only_the_first_of_a_run_of_fences_stays():
    assert without_repeated_fences((FENCE + PRODUCT) * 3) == FENCE + PRODUCT * 3


@pytest.mark.parametrize(
    "between",
    [
        "bar.sync 0;",
        "cp.async.wait_group 2;",
        "st.shared.b32 [%r1], %r2;",
        "@%p1 stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1], {%r2, %r3, %r4, %r5};",
        "mov.b32 %r1, %r2; st.shared.b32 [%r1], %r2;",
        "$L__BB0_1:",
        "unheard.of %r1;",
    ],
)
def test_a_fence_that_may_order_something_stays(between):
    ptx = f"{FENCE}{PRODUCT}{between}\n{PRODUCT}{FENCE}"
    assert without_repeated_fences(ptx) == ptx


@pytest.mark.parametrize("last", [FENCE, f"@%p1{FENCE}{PRODUCT}", f"fence.proxy.async;\n{PRODUCT}"])
def test_another_count_of_fences_is_left_alone(last):
    ptx = (FENCE + PRODUCT) * 2 + last
    assert without_repeated_fences(ptx) == ptx


MEETING = "\tbar.sync 2, 128;\n"


def election(guard, condition=9):
    return f"\telect.sync %r1|%p1{guard}, -1;\n\tand.pred %p{guard}, %p{condition}, %p1{guard};\n"


def tma_load(guard):
    return f"\t@%p{guard} cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes [%r1];\n"


def test_loads_that_follow_one_another_need_one_meeting_and_one_thread():
    ptx = "".join(MEETING + election(guard) + tma_load(guard) for guard in (1, 2, 3))
    assert in_bursts(ptx) == MEETING + "".join(election(guard) + tma_load(1) for guard in (1, 2, 3))


@pytest.mark.parametrize(
    ("between", "condition"),
    [("", 8), ("$L__BB0_1:", 9), ("ld.shared.b32 %r1, [%r2];", 9), ("bar.sync 3, 256;", 9), (SCORES, 9)],
)
def test_a_meeting_that_may_order_something_stays(between, condition):
    ptx = f"{election(1)}{tma_load(1)}{between}\n{MEETING}{election(2, condition)}{tma_load(2)}"
    assert in_bursts(ptx) == ptx


def test_the_rewriters_are_part_of_the_disk_caches_key():
    def key(getsource):
        hook._hash_of.cache_clear()
        source = dict(REWRITTEN)["source"]
        with (
            patch.object(hook.inspect, "getsource", getsource),
            patch.object(source.__base__, "hash", lambda _: "kernel"),
        ):
            return object.__new__(source).hash()

    names = ("hook", "narrowing", "one_copy", "operand_copies", "nothing")
    keys = {key(lambda module, name=name: name * module.__name__.endswith(name)) for name in names}
    hook._hash_of.cache_clear()
    assert len(keys) == len(names) and all("kernel" in text for text in keys)


def test_other_threads_and_other_hooks_are_not_disturbed(monkeypatch):
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", lambda *given: seen.append(given))
    theirs = triton.knobs.runtime.add_stages_inspection_hook

    def compiled():
        stages = {"ptx": lambda: TWO_CHUNKS}
        triton.knobs.runtime.add_stages_inspection_hook(None, stages)
        return stages["ptx"]()

    with hook.rewriting((without_operand_copies,)), ThreadPoolExecutor() as other_thread:
        assert other_thread.submit(compiled).result() == TWO_CHUNKS != compiled()
    assert len(seen) == 2 and triton.knobs.runtime.add_stages_inspection_hook is theirs


@pytest.mark.parametrize(("family", "dim"), [("hopper", 40), ("hopper", 160), ("mma", 112)])
def test_the_kernel_gives_the_same_bits_when_it_is_left_alone(cuda, calls, family, dim, monkeypatch):
    from anyhead._runtime import launcher

    q, k, v = qkv(cuda, 1500, 700, dim, heads=24)
    if anyhead.explain(q, k, v).family != "hopper":
        pytest.skip("needs sm_90")
    attend = anyhead.use_kernel(family)(anyhead.attention)
    changed, left_alone = attend(q, k, v), []
    monkeypatch.setattr(launcher, "_LOADED", {})
    monkeypatch.setattr(hook, "rewritten", lambda ptx, _: left_alone.append(ptx) or ptx)
    monkeypatch.setattr(hook, "_hash_of", lambda _: uuid4().hex)
    assert torch.equal(attend(q, k, v), changed) and left_alone


SELECTS = """
    .reg .pred %p<9>;
    selp.f32 %r2, %r1, 0fFF800000, %p1;
    selp.f32 %r3, %r2, 0fFF800000, %p2;
    ex2.approx.f32 %r4, %r3;
"""


def test_selects_in_a_row_become_one():
    joined = with_joined_selects(SELECTS)
    assert re.findall(r"selp[^;]+", joined) == ["selp.f32 %r3, %r2, 0fFF800000, %joined"]
    assert "mov.b32 %r2, %r1; mov.pred %pending0, %p1;" in joined
    assert "and.pred %joined, %pending0, %p2;" in joined


@pytest.mark.parametrize("more", ["add.f32 %r5, %r2, %r4;", "mov.b32 %r2, %r4;", ".reg .pred %p<3>;"])
def test_a_select_stays_if_its_result_has_another_use(more):
    assert with_joined_selects(SELECTS + more) == SELECTS + more


@pytest.mark.parametrize(
    ("between", "count"),
    [("add.s32 %r1, %r1, 1;", 1), ("st.shared.b32 [%r1], %r2;", 2), ("$L__BB0_3:", 2), ("@%p1 bra END;", 2)],
)
def test_a_barrier_is_spared_only_across_arithmetic(between, count):
    ptx = f"// the warps need not meet\n{between}\nbar.sync 2, 128;\nbar.sync 2, 128;"
    assert without_spared_barriers(ptx).count("bar.sync") == count
