"""Where a release of Triton breaks Gluon, plain Triton kernels take over, with one warning."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from fresh_process import in_a_fresh_process
from inputs import qkv, stored_as

import anyhead
from anyhead._api.dispatch import fallback, forward
from anyhead._runtime.releases import CompilerError
from anyhead._spec.target import TARGETS


def test_in_a_process_where_gluon_cannot_be_imported():
    in_a_fresh_process("import test_fallback; test_fallback.without_gluon()")


def without_gluon():
    sys.modules["triton.experimental.gluon"] = None
    from anyhead._runtime import launcher

    q, k, v = qkv("cpu", 600, 600, 64, heads=16)
    first_calls = {
        "hopper": lambda: anyhead.attention(q, k, v),
        "decoding": lambda: anyhead.attention(q[:, :1], stored_as(k, "q8_0"), v),
        "backward": lambda: anyhead.attention(q[:, :1].clone().requires_grad_(), k, v).sum().backward(),
    }
    for target, family in (("sm_90", "mma"), ("sm_75", "tile")):
        for name, call in first_calls.items():
            fallback._without_gluon.clear()
            forward.target_of = lambda device, target=TARGETS[target]: target
            with (
                patch.object(launcher, "run", return_value=None) as run,
                warnings.catch_warnings(record=True) as seen,
            ):
                warnings.simplefilter("always")
                call(), call()
            assert ["Gluon" in str(warning.message) for warning in seen] == [True], (target, name, seen)
            assert run.call_count == (4 if name == "backward" else 2)
            assert anyhead.explain(q, k, v).family == family
    with anyhead.use_kernel("turing"), pytest.raises(ValueError, match="turing needs Gluon"):
        anyhead.attention(q, k, v)


@pytest.mark.parametrize(
    ("failures", "gives_up"),
    [
        ([CompilerError("its cause")], True),
        ([CompilerError(), CompilerError()], False),
        ([torch.OutOfMemoryError()], False),
        ([RuntimeError("CUDA error")], False),
        ([OSError()], False),
        ([TypeError()], False),
    ],
    ids=[
        "only Gluon fails",
        "all kernels fail",
        "no memory",
        "the GPU fails",
        "a full disk",
        "our own fault",
    ],
)
def test_gluon_is_given_up_only_where_it_is_the_cause(failures, gives_up, monkeypatch):
    monkeypatch.setattr(forward, "target_of", lambda device: TARGETS["sm_90"])
    q, k, v = qkv("cpu", 600, 600, heads=16)
    with (
        patch.object(forward, "_execute", side_effect=[*failures, (q, None)]),
        pytest.warns(RuntimeWarning, match="its cause") if gives_up else pytest.raises(type(failures[-1])),
    ):
        anyhead.attention(q, k, v)
    assert anyhead.explain(q, k, v).family == ("mma" if gives_up else "hopper")


@pytest.mark.parametrize("failure", [RuntimeError, TypeError, OSError, MemoryError])
def test_only_the_compilers_own_failures_are_blamed_on_it(failure):
    pytest.importorskip("triton")
    from anyhead._runtime.compiler import Variant, compile_variant

    variant = Variant(SimpleNamespace(params=[], __name__="attend"), (), (("source", Mock()),))
    with (
        patch("triton.compile", side_effect=failure("its cause")),
        pytest.raises(CompilerError if failure in (RuntimeError, TypeError) else failure, match="its cause"),
    ):
        compile_variant(variant, TARGETS["sm_90"])
