"""What `precision` takes, refuses and explains."""

from functools import partial

import pytest
import torch
from inputs import ints, meta, paged, qkv
from reference import assert_right

import anyhead

attention = partial(anyhead.attention, precision="8bit")


@pytest.mark.parametrize("value", ["fp8", "8BIT", 8, True])
def test_an_unknown_precision(value):
    with pytest.raises(ValueError, match=f"precision={value!r} is unknown; pass '8bit'"):
        anyhead.attention(*qkv("cpu", 4, 4), precision=value)


def test_gradients_are_refused():
    q, k, v = qkv("cpu", 4, 4)
    with pytest.raises(NotImplementedError, match="precision='8bit' has no gradients"):
        attention(q, k, v.requires_grad_())
    with torch.no_grad():
        assert torch.equal(attention(q, k, v), anyhead.attention(q, k, v))


@pytest.mark.parametrize(
    "options",
    [{"dropout": 0.1}, {"return_max_logit": True}, {"kv_indices": ints("cpu", [[[0]] * 4])}],
    ids=lambda options: next(iter(options)),
)
def test_options_that_need_16_bits(options):
    with pytest.raises(ValueError, match=f"precision='8bit', but {next(iter(options))}"):
        attention(*qkv("cpu", 4, 4), **options)


def test_caches_and_invariance_need_16_bits():
    q, k, v = qkv("cpu", 4, 32, 64)
    with pytest.raises(ValueError, match="but v is paged or quantised"):
        attention(q, k, anyhead.quantize(v, "q8_0"))
    with pytest.raises(ValueError, match="but k is paged or quantised"):
        attention(q, *paged((k, v), 16))
    with anyhead.batch_invariant(), pytest.raises(ValueError, match=r"but batch_invariant\(\) holds"):
        attention(q, k, v)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("sm_90", "Q·K is in int8 and P·V in fp8"),
        ("sm_86", "Q·K is in int8"),
        ("sm_120", "Q·K is in int8"),
        ("sm_75", "so it computes in 16 bits"),
        ("gfx1100", "so it computes in 16 bits"),
    ],
)
def test_explain_names_the_products(target, words):
    assert anyhead.explain(*meta(128), precision="8bit", target=target).reason.endswith(words)
    assert "8" not in anyhead.explain(*meta(64), target=target).reason.replace(target, "")


def test_the_cpu_computes_as_usual():
    q, k, v = qkv("cpu", 20, 50)
    assert_right(*attention(q, k, v, return_lse=True), q, k, v)


def test_in_a_compiled_graph(planned_device):
    q, k, v = qkv(planned_device, 130, 150, 64)
    compiled = torch.compile(lambda *x: attention(*x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v), attention(q, k, v))
