"""The shapes that are measured, and the work in them."""

import csv
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from typing import Any

import torch

from anyhead._spec.formats import FORMATS
from anyhead._tools.bench.patterns import RULES, visible


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    batch: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    v_dim: int
    kv_format: str = "f16"  # f16 stands for the benchmark's dtype
    causal: bool = False
    v_in_k: bool = False
    top_k: int = 0  # if set, the keys that each query selects
    target: float | None = None  # the speed-up aimed for on an H100
    pattern: str = ""  # "additive" (a random mask), "dense" (`causal` as a mask), or one of `patterns.RULES`
    heads_first: bool = False  # in memory
    page_size: int = 0
    lengths: str = ""  # "even" or "uneven": `kv_lens`, whose mean is `kv_len`
    window: int = 0  # if set, each query sees only this many keys, up to its own
    backward: bool = False  # as well
    invariant: bool = False  # under `batch_invariant`
    writes: str = ""  # "plain" or "rotary": the last token goes into the cache first
    prompt: int = 0  # if set, the tokens of one more sequence, which is prefilled in the same call
    dropout: float = 0.0  # in a row with `backward`

    def parts(self) -> tuple["Row", "Row"]:
        """The sequences that decode, and the prompt."""
        return replace(self, prompt=0), replace(
            self, prompt=0, batch=1, q_len=self.prompt, kv_len=self.prompt
        )

    @property
    def scores(self) -> int:
        """Query-key pairs that count, over all heads."""
        if self.prompt:
            return sum(part.scores for part in self.parts())
        pairs = self.q_len * (self.top_k or self.window or self.kv_len)
        if self.causal and not (self.top_k or self.window):
            queries = min(self.q_len, self.kv_len)
            pairs = queries * self.kv_len - queries * (queries - 1) // 2
        if self.pattern in RULES:
            pairs = int(visible(self.pattern, self.kv_len, "cpu").expand(self.q_len, -1).count_nonzero())
        return self.batch * self.q_heads * pairs

    @property
    def flops(self) -> int:
        widths = 4 * self.head_dim + 3 * self.v_dim if self.backward else self.head_dim + self.v_dim
        return 2 * self.scores * widths

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """The least that must be read of K and V."""
        keys = min(self.q_len * self.top_k, self.kv_len) or self.window or self.kv_len
        elements = self.batch * keys * self.kv_heads * (self.head_dim + (0 if self.v_in_k else self.v_dim))
        stored = FORMATS[self.kv_format]
        return (
            elements * dtype.itemsize
            if self.kv_format == "f16"
            else elements * stored.block_bytes // stored.block
        )

    def bytes_moved(self, dtype: torch.dtype) -> int:
        if self.prompt:
            return sum(part.bytes_moved(dtype) for part in self.parts())
        rows = self.batch * self.q_len * self.q_heads
        return self.kv_bytes(dtype) + rows * (self.head_dim + self.v_dim) * dtype.itemsize

    def shrunk(self) -> "Row":
        """Small enough for a CPU."""
        kv_len = min(self.kv_len, 256 if self.q_len == self.kv_len else 512)
        q_len = kv_len if self.q_len == self.kv_len else min(self.q_len, 32)
        return replace(
            self,
            batch=min(self.batch, 2),
            q_len=q_len,
            kv_len=kv_len,
            top_k=min(self.top_k, 64),
            window=min(self.window, 64),
            prompt=min(self.prompt, 64),
            target=None,
        )


def scoreboard() -> list[Row]:
    lines = (files(__package__) / "scoreboard.csv").read_text(encoding="utf-8").splitlines()
    kinds = {field.name: field.type for field in fields(Row)}
    return [
        Row(**{name: _parsed(text, kinds[name]) for name, text in line.items()})
        for line in csv.DictReader(lines)
    ]


def _parsed(text: str, kind: Any) -> Any:
    return text if kind is str else kind(int(text)) if kind in (int, bool) else float(text)
