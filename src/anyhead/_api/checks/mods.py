"""Checks what a call's functions capture, and its BlockMask."""

from anyhead._api import checks
from anyhead._api.mods.recording import KINDS
from anyhead._spec.call import MAX_LENGTH, Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.mods.parsing import Mod
from anyhead._spec.mods.ranges import INT64
from anyhead._spec.mods.traced import BlockLists, Mods


def check_mods(call: Call, mods: Mods) -> None:
    for number in mods.ints:
        checks.integer("a number in score_mod or mask_mod", number, *INT64)
    for name, mod in (("score_mod", call.score_mod), ("mask_mod", call.mask_mod)):
        if mod is not None:
            _check_reads(name, mod, call, mods)
            if any(mods.ints[place] == 0 for place in mod.divisors):
                raise ZeroDivisionError(f"{name} divides an integer by the number 0; use another divisor")
    if mods.blocks is not None:
        _check_lists(mods.blocks, call)
        _check_lengths(mods.blocks, call)


def _check_reads(name: str, mod: Mod, call: Call, mods: Mods) -> None:
    """As far as an index is one of the function's arguments, and the host knows their values."""
    known = {"batch": range(call.batch), "head": range(call.q.shape[2])}
    known |= {"query": call.known_positions or range(0), "key": call.known_keys or range(0)}
    for read in mod.reads:
        tensor = mods.captured[read.tensor]
        checks.tensor(f"{name}'s captured tensor", tensor, dtypes=KINDS, device=call.q.device)
        for size, index in zip(tensor.shape, read.indices, strict=True):
            argument = mod.graph.nodes[index].op
            if (values := known.get(argument)) and not -size <= values[0] <= values[-1] < size:
                raise IndexError(
                    f"{name} indexes a tensor of shape {tuple(tensor.shape)} by the {argument}, which runs "
                    f"from {values[0]} to {values[-1]}; make that axis large enough"
                )


def _check_lists(blocks: BlockLists, call: Call) -> None:
    for size in (blocks.block_q, blocks.block_k):
        checks.integer("mask.BLOCK_SIZE", size, 1, 2**30)
    for length in (blocks.positions, blocks.keys):
        checks.integer("mask.seq_lengths", length, 0, MAX_LENGTH)
    heads, shape = (call.batch, call.q.shape[2]), blocks.partial_counts.shape
    for _, counts, indices in blocks.lists:
        checks.indices("mask", counts, call.q.device)
        checks.indices("mask", indices, call.q.device)
        if not (counts.ndim == 3 and counts.shape == indices.shape[:-1] == shape):
            raise ValueError(
                f"mask has counts of shape {tuple(counts.shape)} and lists of shape {tuple(indices.shape)}; "
                "make it with create_block_mask or BlockMask.from_kv_blocks"
            )
    if any(size not in (1, wanted) for size, wanted in zip(shape, heads, strict=False)):
        raise ValueError(
            f"mask was made for (batch, heads) = {tuple(shape[:2])}; "
            f"make it for {heads}, or with None for either"
        )
    if shape[2] < cdiv(blocks.positions, blocks.block_q):
        raise ValueError(
            f"mask has {shape[2]} rows of blocks, too few for its {blocks.positions} queries; "
            "set its seq_lengths after slicing it"
        )


def _check_lengths(blocks: BlockLists, call: Call) -> None:
    """A mask for a whole sequence also serves any of its queries."""
    positions, keys = call.known_positions, call.known_keys
    made_for = f"mask was made for {blocks.positions} queries and {blocks.keys} keys"
    if keys is not None and blocks.keys != len(keys):
        raise ValueError(f"{made_for}, but there are {len(keys)} keys; make it for those")
    if positions and keys is not None:
        is_whole = blocks.positions == blocks.keys >= positions.stop
        if positions.start < 0 or not (blocks.positions == positions.stop or is_whole):
            by_default = (
                ", or pass q_offset=0" if call.q_offset is None and len(positions) != len(keys) else ""
            )
            raise ValueError(
                f"{made_for}, but the queries are at positions {positions[0]} to {positions[-1]}; "
                f"make it for {positions.stop} queries{by_default}"
            )
