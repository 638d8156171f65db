"""Seeded random functions for FlexAttention's interface, and PyTorch's eager implementation of that."""

import math
import operator
import random

import torch
from torch._higher_order_ops.flex_attention import math_attention


def eager_flex(q, k, v, score_mod, mask_mod):
    """(out, lse). It is what `flex_attention` runs without a compiler, though on a CPU not with gradients."""
    out, lse = math_attention(q, k, v, score_mod, (mask_mod,), q.shape[3] ** -0.5, {})[:2]
    return out, lse * math.log(2)


class RandomMods:
    """Each function takes (captured tensors, score, batch, head, query, key)."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def captured(self, device):
        generator = torch.Generator().manual_seed(self.random.randrange(2**30))
        tensors = {
            "row": torch.randn(11, generator=generator),
            "table": torch.randn(7, 5, generator=generator),
            "scalar": torch.randn((), generator=generator),
            "ids": torch.randint(-4, 5, (13,), generator=generator),
        }
        return {name: x.to(device) for name, x in tensors.items()}

    def integer(self, depth):
        if depth == 0:
            place = self.random.choice([0, 1, 2, 2, 3, 3])
            return lambda t, s, *indices: indices[place]
        a, b = self.integer(depth - 1), self.integer(self.random.randrange(depth))
        n, is_so = self.random.choice([-7, -2, 3, 8, 13]), self.condition(depth - 1)
        form = self.random.choice(
            [
                lambda t, x, y, z: x + y,
                lambda t, x, y, z: x - y,
                lambda t, x, y, z: x * n - y,
                lambda t, x, y, z: (x - y) // n,
                lambda t, x, y, z: (x - y) % n,
                lambda t, x, y, z: x % (y.abs() + 1),
                lambda t, x, y, z: torch.div(y - x, n, rounding_mode="trunc"),
                lambda t, x, y, z: x ^ y,
                lambda t, x, y, z: (x - y).abs().clamp(max=abs(n)),
                lambda t, x, y, z: t["ids"][x % 26 - 13],
                lambda t, x, y, z: torch.where(z, x, -y),
            ]
        )
        return lambda t, *given: form(t, a(t, *given), b(t, *given), is_so(t, *given))

    def condition(self, depth):
        a, b = self.integer(depth), self.integer(self.random.randint(0, depth))
        if depth > 0 and self.random.random() < 0.4:
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            form = self.random.choice([operator.and_, operator.or_, operator.xor, lambda x, y: ~x | y])
        else:
            form = self.random.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.ne])
        return lambda *given: form(a(*given), b(*given))

    def real(self, depth):
        if depth == 0:
            return lambda t, s, *indices: s
        a, b = self.real(depth - 1), self.real(self.random.randrange(depth))
        whole, is_so, c = (
            self.integer(self.random.randint(0, 2)),
            self.condition(1),
            self.random.uniform(0.5, 3),
        )
        form = self.random.choice(
            [
                lambda t, x, y, i, z: x - y * (c / 8),
                lambda t, x, y, i, z: c * torch.tanh(x / c),
                lambda t, x, y, i, z: x * torch.sigmoid(y),
                lambda t, x, y, i, z: x + t["row"][i % 22 - 11],
                lambda t, x, y, i, z: x + t["table"][i % 7, i // 3 % 5] * t["scalar"],
                lambda t, x, y, i, z: x * t["table"][i % 7, i * 0 - 2] + y,
                lambda t, x, y, i, z: x - torch.log1p(i.abs().to(x.dtype) * c),
                lambda t, x, y, i, z: x / (1 + y**2).sqrt(),
                lambda t, x, y, i, z: torch.where(z, x, y.sin() * -c),
                lambda t, x, y, i, z: x + (-y.square()).exp() * t["scalar"],
            ]
        )
        return lambda t, *given: form(t, *(x(t, *given) for x in (a, b, whole, is_so)))
