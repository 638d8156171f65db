"""Rows that are a serving engine's step. The peers only attend, on unpaged caches in the queries' dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import anyhead
from anyhead._tools.bench.inputs import make_inputs
from anyhead._tools.bench.measure import Measurement, checked_peers, measured
from anyhead._tools.bench.rows import Row


def measure_step(row: Row, dtype: torch.dtype, device: torch.device) -> Measurement:
    """Each sequence's last K and V are written first. The rotation is by zero, so that the peers agree."""
    inputs = make_inputs(row, dtype, device)
    page, place = divmod(row.kv_len - 1, row.page_size)
    keys: Any = inputs.stored[0][0]
    slots = keys.table[:, page] * row.page_size + place
    rotary: dict[str, Any] = {}
    if row.writes == "rotary":
        cos, positions = inputs.q.new_ones(row.kv_len, row.head_dim // 2), inputs.options["kv_lens"] - 1
        rotary = {"rotary_cos": cos, "rotary_sin": torch.zeros_like(cos), "positions": positions}

    def step(caches: Any, new: Any) -> Tensor:
        anyhead.write_cache(caches, new, slots, **rotary)
        return inputs.attend(*caches)

    news = [tuple(x[:, row.kv_len - 1].clone() for x in pair) for pair in inputs.plain]
    ours = [partial(step, *pair) for pair in zip(inputs.stored, news, strict=True)]
    error, family = inputs.exact().checked_error(ours[0]()), inputs.family()
    return measured(row, family, ours, error, checked_peers(row, inputs), inputs.q)


def measure_mixed(row: Row, dtype: torch.dtype, device: torch.device) -> Measurement:
    """A prompt beside the sequences that decode, in one call. The peers make two."""
    decoding, prompt = row.parts()
    old, new = make_inputs(decoding, dtype, device), make_inputs(prompt, dtype, device)
    q, ints = torch.cat([old.q[:, 0], new.q[0]]), partial(torch.tensor, dtype=torch.int32, device=device)
    starts = ints([*range(row.batch + 1), len(q)])
    options: dict[str, Any] = {"kv_lens": ints([row.kv_len] * row.batch + [row.prompt]), "causal": True}
    options["max_q_len"] = row.prompt
    caches = [[_joined(*pair) for pair in zip(kv, new.stored[0], strict=True)] for kv in old.stored]
    ours = [partial(anyhead.varlen_attention, q, k, v, starts, **options) for k, v in caches]
    first, second = ours[0]().split([row.batch, row.prompt])
    error = max(old.exact().checked_error(first[:, None]), new.exact().checked_error(second[None]))
    decoders, left_out = checked_peers(decoding, old)
    prefillers = checked_peers(prompt, new)[0]
    peers: dict[str, Any] = {
        name: [partial(_both, call, prefillers[backend][0]) for call in calls]
        for name, calls in decoders.items()
        if (backend := name.removesuffix(" folded")) in prefillers
    }
    family = anyhead.explain(q, caches[0][0], caches[0][1], starts, **options).family
    return measured(row, family, ours, error, (peers, left_out), q)


def _joined(first: Any, second: Any) -> anyhead.Paged:
    """One pool, whose table has the rows of both."""
    tables = [*first.table, *(second.table + len(first.pages))]
    table = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
    return anyhead.Paged(torch.cat([first.pages, second.pages]), table)


def _both(first: Callable[[], object], second: Callable[[], object]) -> object:
    return first(), second()
