"""Each operation that a function may use means what it means in PyTorch, and so does its derivative.

With a single key, a query's lse is the function's result.
"""

import math
import operator
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import anyhead

INTS = [-(2**40) - 3, -(2**31), -97, -8, -3, -1, 0, 1, 2, 5, 8, 63, 64, 2**31 - 1, 2**33 + 1]
REALS = [-7.5, -2.5, -2.0, -0.3, -1e-3, 0.0, 1e-5, 0.1, 0.5, 1.0, 1.5, 3.0, 25.0]
UNARY = "neg abs sign square exp exp2 expm1 tanh sigmoid sin cos erf floor ceil trunc round relu"
OF_POSITIVES = "log log2 log10 log1p sqrt rsqrt reciprocal"
OF_REALS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: lambda a, b, name=name: getattr(a.abs() + 1e-4, name)() for name in OF_POSITIVES.split()},
    "arithmetic": lambda a, b: torch.sub(3 - a * b, b / 7, alpha=2) + 2 / (a * a + 1),
    "minimum": torch.minimum,
    "maximum": torch.max,
    "clamp": lambda a, b: a.clamp(-2.0).clamp(max=b) + b.clamp_min(0.5),
    "powers": lambda a, b: a**3 + (b.abs() + 1) ** -2 + (a.abs() + 1) ** 0.5 + 2 ** (b / 8) + (a / 9) ** 11,
    "any power": lambda a, b: (a.abs() / 9 + 0.5) ** (b / 4),
    "remainder": lambda a, b: a % 0.75 + a.fmod(-2) + a % (b.abs() + 0.25),
    "floor_divide": lambda a, b: (a // -0.5 + torch.div(b, 2, rounding_mode="trunc")).detach() + a,
    "where": lambda a, b: a.where(a > b, b * 2).masked_fill(b == 0, 4) + torch.where(a <= 0, 1.5, b),
    "softplus": lambda a, b: F.softplus(a) + F.softplus(b, 2, 3),
    "conversions": lambda a, b: a.long() + b.bool() + (a / 3).half().to(a.dtype) + a.detach() * b,
    "tests": lambda a, b: (a / b).isnan() + 2 * (a / b).isinf() + 4 * (a / b).isfinite() + a,
}
OF_INTS = {
    **{op.__name__: op for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_)},
    **{op.__name__: op for op in (operator.xor, operator.lshift, operator.rshift, operator.lt, operator.eq)},
    "floor_divide": lambda a, b: a // b.where(b != 0, 7),
    "remainder": lambda a, b: a % b.where(b != 0, 7),
    "fmod": lambda a, b: a.fmod(b | 1) + torch.div(a, b | 1, rounding_mode="trunc"),
    "by numbers": lambda a, b: a // 7 + a // -7 + b % 96 + b % -5 + a // 1 + b // 64 + a % (2**31 - 1),
    "powers": lambda a, b: a**2 + (a % 5 - 2) ** b.clamp(-3, 20) + 2 ** (b % 40),
    "unary": lambda a, b: ~a + 3 * a.abs() - b.sign() + torch.minimum(a, b) + b.clamp(4, 9),
    "logic": lambda a, b: ((a > 0) + (b > 0)) + 2 * torch.logical_xor(a, b) + 4 * a.logical_not(),
    "narrowed": lambda a, b: a.to(torch.uint8) + b.to(torch.int8).long() + a.int() * b.int(),
}


def results_of(function, count, device):
    """For each of so many queries, which is all that it is given."""
    q, k = (torch.zeros(1, length, 1, 16, device=device) for length in (count, 1))
    _, lse = anyhead.attention(
        q, k, k, score_mod=lambda s, b, h, i, j: function(i), q_offset=0, return_lse=True
    )
    return lse.flatten()


@pytest.mark.parametrize("name", OF_REALS)
def test_on_reals(general_device, name):
    a, b = (
        torch.tensor(x, device=general_device, requires_grad=True)
        for x in zip(*product(REALS, REALS), strict=True)
    )
    found, exact = (
        results_of(lambda i: OF_REALS[name](a[i], b[i]), len(a), a.device),
        OF_REALS[name](a.double(), b.double()),
    )
    # A few roundings in fp32; exp(25) magnifies that of its argument 25 times.
    torch.testing.assert_close(found.double(), exact, rtol=4e-6, atol=2e-6)
    ours, theirs = (torch.autograd.grad(x.sum(), (a, b), materialize_grads=True) for x in (found, exact))
    for x, y in zip(ours, theirs, strict=True):  # the sums of a gradient resolve 2^-50 of its largest term
        torch.testing.assert_close(x, y, rtol=4e-6, atol=2e-6 + 2**-50 * float(y.abs().max()))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("name", OF_INTS)
def test_on_integers(general_device, name, dtype):
    if (dtype != torch.int64 and name in ("lshift", "rshift", "powers")) or (dtype, name) == (
        torch.uint8,
        "by numbers",
    ):
        pytest.skip("PyTorch leaves it undefined, or refuses it")
    a, b = (torch.tensor(x).to(dtype) for x in zip(*product(INTS, INTS), strict=True))
    a = a.clamp(min=torch.iinfo(dtype).min + 1)  # the least one over -1 would trap
    exact = OF_INTS[name](a, b).long() % 1000003
    a, b = a.to(general_device), b.to(general_device)
    found = results_of(lambda i: OF_INTS[name](a[i], b[i]).long() % 1000003, len(a), a.device)
    assert torch.equal(found.cpu().round().long(), exact)


@pytest.mark.parametrize("factor", [3, 2**20, 2**40, -(2**31)])
def test_an_index_has_64_bits(general_device, factor):
    def function(i):
        return (i * factor * (i - 9) // 7 % 1009 + (i - 150) // 96).float()

    found = results_of(function, 300, general_device)
    assert torch.equal(found.round(), function(torch.arange(300, device=general_device)))


def test_a_quotient_that_is_rounded_down_is_exact(general_device):
    def function(i):
        return (
            (i / 7).floor() + 100 * (torch.log((i + 8) / 8) / math.log(17) * 8).long() + (i * i).sqrt().long()
        )

    found = results_of(function, 120, general_device)
    assert torch.equal(found.cpu().round(), function(torch.arange(120)))


def test_so_are_whole_powers_and_their_logarithms(general_device):
    def function(i):
        return (3.0 ** (i % 8)).long() + (i <= 5.0 ** (i % 3 + 1)) + 9 * (10.0 ** (i % 7)).log10().floor()

    found = results_of(function, 130, general_device)
    assert torch.equal(found.cpu().round(), function(torch.arange(130)))


def test_captured_floats_keep_the_meaning_of_their_dtype(general_device):
    times = 1.7e9 + 10.5 * torch.arange(20, dtype=torch.float64, device=general_device)
    shares = torch.tensor([0.1, 0.3, 0.7, 0.9] * 5, device=general_device).bfloat16()

    def function(i):
        return (times[i] - 1700000001.25).abs().sqrt() + times[i] // 7 % 3 + 100 * (shares[i] > 0.3)

    found = results_of(function, 20, general_device)
    torch.testing.assert_close(found, function(torch.arange(20, device=general_device)).float())
