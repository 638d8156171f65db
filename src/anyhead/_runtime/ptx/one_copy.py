"""One copy of the consumers' code for all their warpgroups.

Triton emits a copy for each. Where tiles are short, most of each copy is in use, and together they overflow
the instruction cache. Triton has no way to share one: its barriers span a whole partition.

In Triton's PTX, the first warpgroup sets up and then runs its own partition. The others are workers: in a
loop, each looks its partition up by its warp's number and runs it, until the first warpgroup ends them.
Here every consumer takes the thread numbers of the first worker, and so runs that one's copy.

PTX that differs from this in any point is left alone, and gives the same results more slowly.
"""

import re

from anyhead._runtime.gluon import constexpr_function, gl, jit

_LABEL = r"\$L__BB\d+_\d+"
_BRANCH = rf"bra(?:\.uni)?\s+({_LABEL});"
_MEETING = r"barrier\.sync\s+1;"  # of all warps, around each partition
_STRAIGHT = r"(?:(?!\bbra\b|\bbarrier\.|\$L__BB).)*"
_ENTRY = re.compile(
    rf"mov\.u32\s+(?P<thread>%r\d+), %tid\.x;(?P<head>{_STRAIGHT})"
    rf"(?:@%p\d+ {_BRANCH}\s+bra\.uni|@!%p\d+ bra)\s+(?P<workers>{_LABEL});"
    rf"(?P<set_up>(?:\s+\3:)?{_STRAIGHT}){_MEETING}",
    re.DOTALL,
)
_TABLE = re.compile(r"st\.shared\S*\.b32\s+\[global_smem\+(\d+)\], \{?([\d, ]+)\}?;")  # a byte for each warp
_LOOK_UP = re.compile(r"ld\.shared(?:::cta)?\.b8\s")
_TARGETS = re.compile(r"\.branchtargets([^;]+);")
_DEBUGGING = re.compile(r"^\$L__tmp\d+:|^\s*\.loc\s.*", re.MULTILINE)
_NUMBER = re.compile(r"shfl\.sync\.idx\.b32 (%r\d+), [^;]+; // one of (\d) consumers")
_OWN_BARRIER = re.compile(r"bar\.sync\s+2, 128;")  # the first worker's
_ANY_BARRIER = re.compile(r"\bbar(?:rier)?\.(?!warp)[^;]+;")
_PING_PONG = re.compile(r"bar\.(?:sync|arrive) %r\d+, 256;")
_SCRATCH = re.compile(r"\b(?:st|atom|red)\.shared|stmatrix")  # which the warpgroups would have to share
_FIRST_OWN_BARRIER = 12  # after those of the ping-pong


@constexpr_function
def _numbering(consumers: int) -> str:
    return f"shfl.sync.idx.b32 $0, $1, 0, 31, -1; // one of {consumers} consumers"


@jit
def opaque_number(warpgroup, consumers: gl.constexpr):
    """The same number, but no constant. The shuffle shows the assembler that a warp's threads agree on it."""
    return gl.inline_asm_elementwise(
        _numbering(consumers), "=r,r", [warpgroup], gl.int32, is_pure=False, pack=1
    )


def with_one_copy(ptx: str) -> str:
    counts = [int(count) for _, count in _NUMBER.findall(ptx)]
    entry, targets = _ENTRY.search(ptx), re.findall(_LABEL, "".join(_TARGETS.findall(ptx)))
    if not (entry and targets and counts and counts == [len(counts)] * len(counts)):
        return ptx
    unlabelled, *rest = re.split(rf"^({_LABEL}):", ptx[entry.end() :], flags=re.MULTILINE)
    blocks = {"": unlabelled, **dict(zip(rest[::2], rest[1::2], strict=True))}
    loops = [label for label, text in blocks.items() if _LOOK_UP.search(text) and re.search(_MEETING, text)]
    shared = _reached([targets[0]], blocks, until=_MEETING)
    if not (
        len(re.findall(r"%tid\.|%warpid", ptx)) == len(loops) == ptx.count(".branchtargets") == 1
        and _following(entry["workers"], blocks) == loops
        and _has_consumers_first(entry["set_up"], len(counts))
        and _can_be_shared("".join(blocks[label] for label in shared))
    ):
        return ptx

    others = [label for label, text in blocks.items() if _NUMBER.search(text) and label not in shared]
    kept = _reached([entry["workers"], *(x for x in targets if x not in others)], blocks)
    *_, last = blocks  # which ends the function
    for label, text in blocks.items():
        if label in shared:
            blocks[label] = _with_own_number(text)
        elif label not in (*kept, last):
            blocks[label] = "\n".join(["", *_DEBUGGING.findall(text), "exit;\n"])
    # Nobody is left to end the workers, so they run once. A loop would also keep more values in registers.
    ending = " ".join(re.findall(rf"setmaxnreg[^;]+;|{_MEETING}", blocks[loops[0]]))
    blocks[loops[0]] = f" {ending} exit;\n$L__once:{blocks[loops[0]]}"
    blocks[entry["workers"]] = re.sub(_BRANCH, "", blocks[entry["workers"]]) + "bra.uni $L__once;\n"
    body = "".join(f"{label}:{text}" if label else text for label, text in blocks.items())
    return ptx[: entry.start()] + _entry_as_workers(entry, len(counts)) + body


def _following(label: str, blocks: dict[str, str]) -> list[str]:
    labels, targets = list(blocks), re.findall(_BRANCH, blocks[label])
    falls_through = not re.search(r"^\s*(bra\.uni|brx|ret)\b", blocks[label], re.MULTILINE)
    return targets + labels[labels.index(label) + 1 :][:falls_through]


def _reached(starts: list[str], blocks: dict[str, str], until: str = "") -> list[str]:
    """From these blocks on, but not past a later one that holds `until`."""
    found = list(starts)
    for label in found:
        if label in starts or not (until and re.search(until, blocks[label])):
            found += [x for x in dict.fromkeys(_following(label, blocks)) if x not in found]
    return found


def _has_consumers_first(set_up: str, consumers: int) -> bool:
    stores = sorted((int(address), words) for address, words in _TABLE.findall(set_up))
    table = [int(word) for _, words in stores for word in words.split(",")]
    return table[: consumers - 1] == [0x01010101 * worker for worker in range(consumers - 1)]


def _can_be_shared(code: str) -> bool:
    barriers = [x for x in _ANY_BARRIER.findall(code) if not (_OWN_BARRIER.match(x) or _PING_PONG.match(x))]
    return (
        len(_NUMBER.findall(code)) == 1
        and len(barriers) == len(re.findall(_MEETING, code)) == 2
        and not _SCRATCH.search(code)
    )


def _with_own_number(block: str) -> str:
    numbering = (
        r"mov.u32 \1, %tid.x; shr.u32 \1, \1, 7; shfl.sync.idx.b32 \1, \1, 0, 31, -1;"
        rf" add.s32 %own_barrier, \1, {_FIRST_OWN_BARRIER};"
    )
    return _OWN_BARRIER.sub("bar.sync %own_barrier, 128;", _NUMBER.sub(numbering, block))


def _entry_as_workers(entry: re.Match[str], consumers: int) -> str:
    """After the set-up, all warps work out again whatever follows from a thread's number."""
    thread, set_up = entry["thread"], entry["set_up"]
    fork = entry.string[entry.start() : entry.start("workers")]
    head = _DEBUGGING.sub("", entry["head"])
    return (
        f".reg .b32 %own_barrier; .reg .pred %consumes;\n{fork}$L__workers;{set_up}\n$L__workers:\n"
        f"mov.u32 {thread}, %tid.x; setp.lt.u32 %consumes, {thread}, {128 * consumers};\n"
        f"@%consumes lop3.b32 {thread}, {thread}, 127, 128, 0xEA;\n"
        f"{head}\nbra.uni {entry['workers']};"
    )
