"""A call's arguments as those of a torch op, which takes only tensors and numbers.

Exported programs hold an op's schema. So `FIXED` never changes, and any other argument comes at the op's
end, with a default.
"""

from itertools import zip_longest
from typing import Any

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import window_sides
from anyhead._api.torch_ops.kv_arguments import PAIR_SCHEMA, PairParts
from anyhead._spec.call import Packing
from anyhead._spec.mods.traced import MOST_CAPTURED, BlockLists, Mods
from anyhead._spec.options import PACKING_KEYWORDS, Options
from anyhead._spec.score_options import PER_HEAD, ScoreOptions

FIXED = (
    f"Tensor q, {PAIR_SCHEMA}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_q_len, "
    "SymInt? max_kv_len, bool return_lse, float? scale, bool causal, SymInt? left, SymInt? right, "
    "SymInt? q_offset, Tensor? q_offsets, Tensor? mask, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? kv_lens, Tensor? kv_indices, float dropout, Tensor? seed"
)
_AS_THEY_ARE = ("return_lse", "scale", "mask", "sinks", "kv_lens", "kv_indices", "dropout", "seed")
CAPTURED = tuple(f"captured{index}" for index in range(MOST_CAPTURED))  # vmap takes no list of tensors
_LISTS = BlockLists._fields[:4]
MODS = ", ".join(
    ["str? score_mod, str? mask_mod, SymInt[] ints, float[] floats, SymInt[] block_sizes"]
    + [f"Tensor? {name}" for name in (*_LISTS, *CAPTURED)]
)

Arguments = dict[str, Any]  # of an op, by name


class Schema:
    def __init__(self, leading: str, *flags: str) -> None:
        """`leading` holds `FIXED`, among the op's own arguments. Its `flags` came later."""
        self.names = [argument.split()[-1] for argument in leading.split(",")]
        later = {"causals": "Tensor", **dict.fromkeys(flags, "bool")}
        later |= {
            x: "Tensor" if x in PER_HEAD else "float" for x in ScoreOptions._fields if x not in self.names
        }
        later["precision"] = "str"
        self.names += later
        self.text = leading + "".join(f", {kind}? {name}=None" for name, kind in later.items())

    def named(self, flat: tuple[Any, ...]) -> Arguments:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        return dict(zip_longest(self.names, flat))

    def flat(self, named: Arguments) -> list[Any]:
        return [named[name] for name in self.names]

    def save(self, ctx: Any, named: Arguments, *results: Tensor) -> None:
        ctx.save_for_backward(*results, *(x if isinstance(x, Tensor) else None for x in named.values()))
        ctx.others = [None if isinstance(x, Tensor) else x for x in named.values()]

    def saved(self, ctx: Any) -> tuple[Arguments, tuple[Tensor, ...]]:
        """The arguments and the results that `save` was given."""
        tensors, count = ctx.saved_tensors, len(ctx.others)
        pairs = zip(tensors[-count:], ctx.others, strict=True)
        return self.named(tuple(other if x is None else x for x, other in pairs)), tensors[:-count]


def to_arguments(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> Arguments:
    offset, (left, right) = options.q_offset, window_sides(options.window)
    named: Arguments = {"q": q, "left": left, "right": right, "q_offset": None, "q_offsets": None}
    named["q_offsets" if isinstance(offset, Tensor) else "q_offset"] = offset
    named["causal"], named["causals"] = False, None
    named["causals" if isinstance(options.causal, Tensor) else "causal"] = options.causal
    named.update(zip(PairParts._fields, PairParts.of(k, v), strict=True))
    named.update(
        zip(PACKING_KEYWORDS, (None,) * 4 if options.packing is None else options.packing, strict=True)
    )
    named.update(zip(ScoreOptions._fields, options.score, strict=True))
    if (mods := options.mods) is not None:
        blocks, unused = (
            (None,) * 4 if mods.blocks is None else mods.blocks,
            MOST_CAPTURED - len(mods.captured),
        )
        named.update(zip((*_LISTS, *CAPTURED), (*blocks[:4], *mods.captured, *[None] * unused), strict=True))
        named |= {"score_mod": mods.score_mod, "mask_mod": mods.mask_mod, "block_sizes": list(blocks[4:])}
        named |= {"ints": list(mods.ints), "floats": list(mods.floats)}
    return named | {name: getattr(options, name) for name in (*_AS_THEY_ARE, "return_max_logit", "precision")}


def pair_in(named: Arguments) -> PairParts:
    return PairParts(*(named[name] for name in PairParts._fields))


def _mods_in(named: Arguments) -> Mods:
    blocks = (
        BlockLists(*(named[name] for name in _LISTS), *named["block_sizes"]) if named["mask_mod"] else None
    )
    captured = tuple(named[name] for name in CAPTURED if named[name] is not None)
    numbers = tuple(named["ints"]), tuple(named["floats"])
    return Mods(named["score_mod"], named["mask_mod"], captured, *numbers, blocks)


def from_arguments(named: Arguments) -> tuple[Tensor, KeysOrValues, KeysOrValues, Options]:
    options = Options(
        causal=named["causal"] if named["causals"] is None else named["causals"],
        window=(named["left"], named["right"]),
        q_offset=named["q_offset"] if named["q_offsets"] is None else named["q_offsets"],
        score=ScoreOptions(*(named[name] for name in ScoreOptions._fields)),
        packing=None
        if named["cu_seqlens_q"] is None
        else Packing(*(named[name] for name in PACKING_KEYWORDS)),
        return_max_logit=bool(named.get("return_max_logit")),
        precision=named["precision"],
        mods=_mods_in(named) if "score_mod" in named else None,
        **{name: named[name] for name in _AS_THEY_ARE},
    )
    return named["q"], *pair_in(named).joined(), options
