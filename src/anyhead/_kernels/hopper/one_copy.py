"""One copy of the consumers' code for all their warpgroups.

Triton emits a copy for each. Where tiles are short, most of each copy is in use, and together they overflow
the instruction cache. So the PTX is changed to send every consumer into the first worker's copy. PTX that
is not as expected is left alone, and gives the same results more slowly.

In Triton's PTX, the first warpgroup sets up and then runs its own partition. The others are workers: in a
loop, each looks its partition up and runs it, until the first warpgroup tells them to end.
"""

import re

from anyhead._kernels.gluon import gl, jit

_LABEL = r"\$L__BB\d+_\d+"
_BRANCH = rf"bra(?:\.uni)?\s+({_LABEL});"
_LOOK_UP = re.compile(r"ld\.shared\.b8\s+(%(rs?)\d+), \[[^]]+\];")
_NUMBER = re.compile(r"shfl\.sync\.idx\.b32 (%r\d+), [^;]+; // the warpgroup's number")
_OWN_BARRIER = re.compile(r"bar\.sync\s+(\d+), 128;")  # 0 is the first warpgroup's, and 2 the first worker's
_START_OR_END = re.compile(r"barrier\.sync\s+1;")  # of a partition
_SCRATCH = re.compile(r"st\.shared|stmatrix")  # which the warpgroups would have to share
_FIRST_OWN_BARRIER = 12  # after those for the turns


@jit
def opaque_number(warpgroup):
    """The same number, but no constant. The shuffle shows the assembler that a warp's threads agree on it."""
    asm: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1; // the warpgroup's number"
    return gl.inline_asm_elementwise(asm, "=r,r", [warpgroup], gl.int32, is_pure=False, pack=1)


def with_one_copy(ptx: str) -> str:
    head, *rest = re.split(rf"^({_LABEL}):", ptx, flags=re.MULTILINE)
    blocks = dict(zip(rest[::2], rest[1::2], strict=True))
    starts = [label for label, text in blocks.items() if _NUMBER.search(text)]
    copies = {_barriers_in(copy, blocks): copy for copy in (_partition(x, blocks) for x in starts)}
    loops = [label for label, text in blocks.items() if _LOOK_UP.search(text) and _START_OR_END.search(text)]
    to_first = re.search(_BRANCH, head)
    if not (
        {(0,), (2,)} <= copies.keys()
        and len(loops) == 1
        and to_first
        and to_first[1] == copies[0,][0]
        and not any(_SCRATCH.search(blocks[label]) for label in copies[2,])
    ):
        return ptx

    for label in copies[2,]:
        blocks[label] = _with_own_number(blocks[label])
    for label in starts:  # the assembler then drops the other copies
        blocks[label] = _NUMBER.sub("exit;", blocks[label])
    blocks[to_first[1]] = _START_OR_END.sub("bra.uni $L__workers;", blocks[to_first[1]], 1)
    blocks[loops[0]] = _LOOK_UP.sub(lambda load: _to_first_worker(load, len(starts)), blocks[loops[0]], 1)
    head = head.replace(".reg ", ".reg .b32 %number, %own_barrier; .reg .pred %consumes, %has_run; .reg ", 1)
    head = re.sub(rf"@\S+ {_BRANCH}", r"mov.pred %has_run, 0; \g<0> $L__workers:", head, count=1)
    return head + "".join(f"{label}:{text}" for label, text in blocks.items())


def _partition(start: str, blocks: dict[str, str]) -> list[str]:
    labels, found = list(blocks), [start]
    for label in found:
        if label == start or not _START_OR_END.search(blocks[label]):
            following = re.findall(_BRANCH, blocks[label])
            if not re.search(r"^\s*bra\.uni", blocks[label], re.MULTILINE):
                following += labels[labels.index(label) + 1 :][:1]
            found += [x for x in dict.fromkeys(following) if x not in found]
    return found


def _barriers_in(partition: list[str], blocks: dict[str, str]) -> tuple[int, ...]:
    return tuple({int(number) for label in partition for number in _OWN_BARRIER.findall(blocks[label])})


def _with_own_number(block: str) -> str:
    numbering = rf"shfl.sync.idx.b32 \1, %number, 0, 31, -1; add.s32 %own_barrier, \1, {_FIRST_OWN_BARRIER};"
    return _OWN_BARRIER.sub("bar.sync %own_barrier, 128;", _NUMBER.sub(numbering, block))


def _to_first_worker(load: re.Match[str], consumers: int) -> str:
    """Nobody is left to tell the workers to end, so they do that when they come here again."""
    return (
        f"@%has_run exit; mov.pred %has_run, 1; {load[0]}"
        f" mov.u32 %number, %tid.x; shr.u32 %number, %number, 7; setp.lt.u32 %consumes, %number, {consumers};"
        f" @%consumes mov.b{16 if load[2] == 'rs' else 32} {load[1]}, 0;"
    )
