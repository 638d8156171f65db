"""Random calls against float64. A case follows from its number alone.

Neighbouring numbers share what a kernel is compiled for, so that a long run does not go on compiling.
"""

import math
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from inputs import DTYPES, FORMATS, amid_nan, paged, stored_as
from reference import assert_gradients_right, assert_right, reference

import anyhead
from anyhead._api.checks.lengths import is_readable

CASES_OF_A_KIND = 25
BLOCKS = {"q1_0": 128, "q2_0": 64, None: 1} | {name: 1 for name in FORMATS if name[0] in "fb"}
ALIGNED_LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    amid_nan,
]
LAYOUTS = {
    "aligned": ALIGNED_LAYOUTS,
    "odd": [partial(amid_nan, margins=(0, 1, 1, 3)), partial(amid_nan, margins=(1, 0, 0, 1))],
    "strided": [lambda x: x.mT.contiguous().mT, lambda x: torch.stack([x, x.detach() * math.nan], 4)[..., 0]],
}


@dataclass(frozen=True)
class Kind:
    dtype: torch.dtype
    dim: int
    v_dim: int
    v_in_k: bool
    formats: tuple[str | None, str | None]
    layout: str
    is_paged: bool
    selects: bool
    mask_dtype: torch.dtype | None
    softcap: float | None
    is_biased: bool
    differentiates: bool


def kind_of(number):
    random = Random(f"kind {number // CASES_OF_A_KIND}")

    def sometimes(chance, choices=(True,), otherwise=None):
        return random.choice(choices) if random.random() < chance else otherwise

    differentiates = random.random() < 0.25
    stored = 0 if differentiates else 0.35
    k_format = sometimes(stored, FORMATS)
    formats = (k_format, sometimes(stored, [None, *FORMATS], k_format))

    def head_size(format):
        usual, odd = range(8, 257, 8), [*range(1, 130), *range(257, 1025, 59), 1024]
        block = BLOCKS.get(format, 32)
        return -(-random.choice(usual if random.random() < 0.7 else odd) // block) * block

    dim, v_dim = map(head_size, formats)
    v_in_k = random.random() < 0.2
    if v_in_k:
        formats, v_dim = (k_format, k_format), min(head_size(k_format), dim)
        if k_format != "q1_0" and random.random() < 0.6:
            dim, v_dim = random.choice([(576, 512), (320, 256)])
    elif formats[0] == formats[1] and random.random() < 0.7:
        v_dim = dim
    return Kind(
        dtype=random.choices(DTYPES, [5, 3, 1])[0],
        dim=dim,
        v_dim=v_dim,
        v_in_k=v_in_k,
        formats=formats,
        layout=sometimes(0.2, ["odd", "strided"], "aligned"),
        is_paged=random.random() < stored,
        selects=random.random() < 0.175,
        mask_dtype=sometimes(0.35, [torch.bool, torch.bool, *DTYPES]),
        softcap=sometimes(0.2, [2.0, 30.0]),
        is_biased=random.random() < 0.3,
        differentiates=differentiates,
    )


class Case:
    """A padded batch. If it is packed, each sequence keeps only its first `q_lens` queries."""

    def __init__(self, number, device, most_scores):
        torch.manual_seed(number)
        self.kind, self.random, self.device = kind_of(number), Random(number), device
        self.batch, self.q_len, self.kv_len, self.kv_heads, self.heads = self._sizes(most_scores)
        self.is_packed = self.chance(0.3) and not (self.kind.mask_dtype and self.kind.differentiates)
        self.options = self._options()
        self.q_lens = self.integers(0, self.q_len + 1, self.batch)
        self.q_lens[0] = self.q_len
        self.packs_keys = self.is_packed and not self.kind.is_paged and self.chance(0.6)
        self.layouts = [self.random.choice(LAYOUTS[self.kind.layout]) for _ in "qkv"]
        self.hints = {name: self.random.choice([None, 1, 9999]) for name in ("max_q_len", "max_kv_len")}

    def __str__(self):
        sizes = f"{self.batch} × {self.q_len} × {self.kv_len}, {self.heads}/{self.kv_heads} heads"
        options = {name: tuple(x.shape) if torch.is_tensor(x) else x for name, x in self.options.items()}
        return f"{self.kind}, {sizes}{', packed' * self.is_packed}, {options}"

    def chance(self, share):
        return self.random.random() < share

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.int32).to(self.device)

    def _sizes(self, most_scores):
        """Never so few results that the plain computation's error, which bounds ours, is luck."""
        choice, kind = self.random.choice, self.kind
        while True:
            batch, kv_heads, group = (
                choice([1, 1, 2, 3, 5, 33]),
                choice([1, 1, 2, 3]),
                choice([1, 1, 2, 4, 7, 20, 71]),
            )
            q_len, kv_len = (
                self.random.randint(1, choice(limits))
                for limits in ([1, 8, 70, 300, 1500], [9, 130, 700, 5000])
            )
            rows = batch * q_len * kv_heads * group
            width = max(kind.dim, kind.v_dim, 64) / 64
            work = max(q_len * group, 16) * batch * kv_heads * max(kv_len, 64) * width
            work *= max(16 / group, 1) if kind.selects else 1
            if rows >= 4 and rows * min(kind.dim, kind.v_dim) >= 128 and work <= most_scores:
                return batch, q_len, kv_len, kv_heads, kv_heads * group

    def _options(self):
        kind, random, options = self.kind, self.random, {}
        if self.chance(0.4):
            options["causal"] = self.chance(0.8) or self.integers(0, 2, self.batch).bool()
        if self.chance(0.25):
            options["window"] = tuple(random.choice([None, random.randint(0, self.kv_len)]) for _ in "lr")
        if self.chance(0.25):
            offsets = self.integers(-self.q_len // 2, self.kv_len, self.batch)
            options["q_offset"] = offsets if self.chance(0.5) else int(offsets[0])
        if self.is_packed or kind.is_paged or self.chance(0.4):
            options["kv_lens"] = self.integers(-1, self.kv_len + 1, self.batch)
            options["kv_lens"][0] = self.kv_len + (0 if kind.is_paged else random.choice([0, 7]))
            if is_readable(options["kv_lens"]):  # only the GPU's kernels clamp them
                options["kv_lens"].clamp_(0, self.kv_len)
        if self.chance(0.3):
            options["sinks"] = torch.randn(self.heads).to(self.device) * 4
        if kind.is_biased and self.chance(0.7):
            options["alibi_slopes"] = (
                torch.rand([self.batch, self.heads][self.chance(0.5) :]).to(self.device) / 8
            )
        if self.chance(0.3) or (kind.is_biased and "alibi_slopes" not in options):
            options["scale"] = random.uniform(0.3, 2) * kind.dim**-0.5 * (-1 if kind.is_biased else 1)
        if kind.softcap:
            options["softcap"] = kind.softcap
        if kind.mask_dtype:
            options["mask"] = self._mask()
        if kind.selects:
            lists, count = random.choice([1, self.q_len]), random.randint(2, min(self.kv_len + 9, 300))
            options["kv_indices"] = self.integers(-3, self.kv_len + 3, self.batch, lists, count)
        return options

    def _mask(self):
        """Patches that are hidden, clear or mixed."""
        shape = [size if self.chance(0.6) else 1 for size in (self.batch, self.heads, self.q_len)]
        run = self.random.choice([1, 100, 300])
        patches = torch.randint(4, (*shape, self.kv_len // run + 1)).repeat_interleave(run, 3)
        patches = patches[..., : self.kv_len]
        mask = (patches == 1) | (patches > 1) & (torch.rand(patches.shape) < 0.7)
        if self.kind.mask_dtype != torch.bool:
            mask = (
                (torch.randn(patches.shape) * (patches > 1)).where(mask, -math.inf).to(self.kind.mask_dtype)
            )
        return (mask.mT.contiguous().mT if self.kind.layout == "strided" else mask).to(self.device)

    def tensors(self):
        """The scores are flat or peaked, and the keys that are not in use are NaN."""
        kind = self.kind
        q = torch.randn(self.batch, self.q_len, self.heads, kind.dim) * self.random.choice([0.3, 3])
        k, v = (torch.randn(self.batch, self.kv_len, self.kv_heads, dim) for dim in (kind.dim, kind.v_dim))
        k *= torch.linspace(*self.random.choice([(1, 1), (0.1, 2), (2, 0.1)]), self.kv_len)[:, None, None]
        q, k, v = (x.to(self.device, kind.dtype) for x in (q, k, v))
        k[~self.keys_in_use()] = v[~self.keys_in_use()] = math.nan
        return q, k, v

    def keys_in_use(self):
        lengths = self.options.get("kv_lens", torch.full((self.batch,), self.kv_len, device=self.device))
        return torch.arange(self.kv_len, device=self.device) < lengths[:, None]

    def queries_in_use(self):
        return torch.arange(self.q_len, device=self.device) < self.q_lens[:, None]

    def stored(self, k, v):
        """As the kernels get them."""
        kind, random = self.kind, Random(str(self))
        size, caches = random.choice([1, 5, 16, 16, 48, 64]), []
        for x, format, layout in zip((k, v), kind.formats, self.layouts[1:], strict=True):
            if kind.is_paged:
                (x,) = paged((x,), size, format)
                if x.table.numel() > 8 and random.random() < 0.3:
                    x.table[-1, 0] = random.choice([-1, x.pages.shape[0], 2**31 - 1])
            caches.append(x if kind.is_paged else stored_as(x, format) if format else layout(x))
        return caches[0], caches[0][..., : kind.v_dim] if kind.v_in_k else caches[1]

    def padded_options(self, kv_len):
        """With the mask as long as whole pages are."""
        if "mask" not in self.options:
            return self.options
        return self.options | {
            "mask": torch.nn.functional.pad(self.options["mask"], (0, kv_len - self.kv_len))
        }

    def ours(self, q, k, v, **options):
        if not self.is_packed:
            return anyhead.attention(self.layouts[0](q), k, v, return_lse=True, **options)
        queries, keys, kv_starts = self.queries_in_use(), self.keys_in_use(), None
        if self.packs_keys:
            k, v, kv_starts = k[keys], v[keys], running_sum(keys.sum(1))
            v = k[..., : self.kind.v_dim] if self.kind.v_in_k else v
            options["kv_lens"] = None
        tokens = self.layouts[0](q[queries][None])[0]
        out, lse = anyhead.varlen_attention(
            tokens, k, v, running_sum(self.q_lens), kv_starts, return_lse=True, **self.hints, **options
        )
        sinks = options.get("sinks", lse.new_full((self.heads,), -math.inf))
        return (
            out.new_zeros(*queries.shape, *out.shape[1:]).index_put((queries,), out),
            sinks.expand(*queries.shape, -1).index_put((queries,), lse.T).mT,
        )

    def reference_options(self, options):
        if not self.is_packed:
            return options
        last_on_last = self.keys_in_use().sum(1) - self.q_lens
        used = self.queries_in_use()[:, None, :, None]
        mask = options.get("mask", used)
        mask = mask.where(used, False if mask.dtype == torch.bool else -math.inf)
        return {"q_offset": last_on_last} | options | {"mask": mask}


def running_sum(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def check_case(case):
    q, k, v = case.tensors()
    stored = case.stored(k, v)
    options = case.padded_options(stored[0].shape[1])
    assert_right(*case.ours(q, *stored, **options), q, *stored, **case.reference_options(options))
    if case.kind.differentiates:
        check_gradients(case, {"q": q, "k": k} | ({} if case.kind.v_in_k else {"v": v}))


def check_gradients(case, leaves):
    options = dict(case.options)
    if case.kind.mask_dtype not in (None, torch.bool) and not case.kind.selects:
        leaves["mask"] = options.pop("mask")
    if "alibi_slopes" in options:
        leaves["alibi_slopes"] = options.pop("alibi_slopes")

    def ours(q, k, v=None, **learnt):
        return case.ours(q, *case.stored(k, k if v is None else v), **options, **learnt)

    def plainly(q, k, dtype, v=None, **learnt):
        v = k[..., : case.kind.v_dim] if v is None else v
        return reference(q, k, v, dtype, **case.reference_options(options | learnt))

    rows = leaves["q"].shape[:3]
    upstream = [torch.randn(*rows, case.kind.v_dim).to(leaves["q"]), torch.randn(rows).to(case.device).mT]
    assert_gradients_right(ours, plainly, leaves, upstream)
