"""A way to reach each forward kernel, so that one test can run on them all."""

from dataclasses import dataclass

import pytest
import torch
from inputs import paged, plan_of, qkv, stored_as
from reference import assert_right

import anyhead


@dataclass(frozen=True)
class Route:
    family: str
    kernel: str
    q_len: int
    dim: int = 72
    v_dim: int | None = None  # if set, V lies within K
    heads: int = 2  # of one KV head
    format: str | None = None
    page_size: int | None = None
    is_invariant: bool = False
    uses_scratch: bool = False  # however few its queries are
    device: str = "cpu"

    def inputs(self, kv_len, q_len=None, **sizes):
        sizes = {"heads": self.heads, "kv_heads": 1} | sizes
        q, k, v = qkv(self.device, self.q_len if q_len is None else q_len, kv_len, self.dim, **sizes)
        return q, k, k[..., : self.v_dim] if self.v_dim else v

    def store(self, k, v):
        """Pages that are not full need `kv_lens`."""
        if self.page_size:
            k, v = paged((k, k if self.v_dim else v), self.page_size, self.format)
        elif self.format:
            k, v = stored_as(k, self.format), stored_as(v, self.format)
        return k, k[..., : self.v_dim] if self.v_dim else v

    def assert_reached(self, *inputs, **options):
        is_reached = plan_of(*inputs, **options).kernel == self.kernel
        self.skip_unless(is_reached or self.kernel != "fwd_short")  # it takes only a few keys
        assert is_reached

    def attend(self, q, k, v, **options):
        """(out, lse), and K, V and the options as they were passed."""
        kv_len, (k, v) = k.shape[1], self.store(k, v)
        if k.shape[1] > kv_len:
            options.setdefault("kv_lens", torch.full((len(q),), kv_len, dtype=torch.int32, device=q.device))
            if "mask" in options:
                options["mask"] = torch.nn.functional.pad(options["mask"], (0, k.shape[1] - kv_len))
        self.assert_reached(q, k, v, **options)
        return anyhead.attention(q, k, v, return_lse=True, **options), (k, v), options

    def check(self, q, k, v, **options):
        results, stored, options = self.attend(q, k, v, **options)
        assert_right(*results, q, *stored, **options)
        return results[0]

    def skip_unless(self, reaches):
        if not reaches:
            pytest.skip("it cannot reach this kernel")

    def takes(self, dtype):
        if self.family == "turing":
            return dtype == torch.float16
        return dtype != torch.float32 or self.kernel in ("cpu", "fwd_portable")

    @property
    def selects(self):
        """The decoding kernel takes selected rows only if they all start alike within 16 bytes."""
        return self.family != "hopper" and not self.format

    @property
    def never_splits(self):
        return self.is_invariant and self.kernel in ("fwd_portable", "fwd_sm80")

    @property
    def has_gradients(self):
        return not (self.format or self.page_size)


ROUTES = {
    "cpu": Route("cpu", "cpu", 40),
    "cpu invariant": Route("cpu", "cpu", 5, is_invariant=True),
    "mma": Route("mma", "fwd_portable", 70, 40),
    "mma few rows": Route("mma", "fwd_portable", 2, 65),  # rows that the decoding kernel cannot copy
    "mma invariant": Route("mma", "fwd_portable", 2, is_invariant=True),
    "short": Route("mma", "fwd_short", 20, 40),
    "turing": Route("turing", "fwd_portable", 9),
    "tile": Route("tile", "fwd_portable", 9),
    "decoding": Route("mma", "fwd_decode", 2, 96, format="q8_0"),
    "decoding pages": Route("mma", "fwd_decode", 2, page_size=16),
    "sm80": Route("mma", "fwd_sm80", 140),
    "sm80 pages": Route("mma", "fwd_sm80", 70, 128, heads=3, page_size=16),
    "sm80 converting": Route("mma", "fwd_sm80", 70, 96, format="q8_0", page_size=8),
    "sm80 from scratch": Route("mma", "fwd_sm80", 70, 96, format="q8_0", page_size=16, uses_scratch=True),
    "sm80 invariant": Route("mma", "fwd_sm80", 70, 40, is_invariant=True),
    "sm80 turing": Route("turing", "fwd_sm80", 70),
    "sm80 scalar": Route("tile", "fwd_sm80", 70, 40),
    "sm80 teams": Route("mma", "fwd_sm80", 4, 576, 512, heads=20),
    "hopper": Route("hopper", "fwd_sm90", 200),
    "hopper from scratch": Route(
        "hopper", "fwd_sm90", 200, 96, format="q8_0", page_size=16, uses_scratch=True
    ),
    "hopper pages": Route("hopper", "fwd_sm90", 200, page_size=16),
    "hopper odd pages": Route("hopper", "fwd_sm90", 70, heads=3, page_size=8),
    "hopper converting": Route("hopper", "fwd_sm90", 70, 96, format="q8_0"),
    "hopper converting pages": Route("hopper", "fwd_sm90", 70, 256, format="q8_0", page_size=16),
    "hopper invariant": Route("hopper", "fwd_sm90", 70, is_invariant=True),
    "latent": Route("hopper", "fwd_latent_sm90", 4, 576, 512, heads=20),
    "latent pages": Route("hopper", "fwd_latent_sm90", 4, 576, 512, heads=20, page_size=16),
}
INTERPRETED_ROUTES = ["cpu", "cpu invariant", "mma", "mma few rows", "short"]
