"""A short run of random calls. differential.py makes a long one."""

import pytest
from differential import failures_of
from machine import INTERPRETED, device_for
from random_calls import CASES_OF_A_KIND


def test_on_the_cpu():
    assert not failures_of(range(0, 60 * CASES_OF_A_KIND, CASES_OF_A_KIND), "cpu")[0]


@pytest.mark.skipif(not INTERPRETED, reason="there is a GPU")
@pytest.mark.parametrize("kind", range(10))
def test_in_the_interpreter(kind):
    device_for("mma")
    assert not failures_of([kind * CASES_OF_A_KIND], "mma")[0]


@pytest.mark.parametrize("kind", range(16))
def test_on_a_gpu(cuda, kind):
    assert not failures_of(range(kind * CASES_OF_A_KIND, kind * CASES_OF_A_KIND + 5))[0]
