"""Layouts that Triton can generate code for on NVIDIA's cards, but does not choose.

These sources make no asynchronous copies, which the cards in question lack.
"""

from anyhead._runtime import compat
from anyhead._runtime.releases import blamed_on_triton

with blamed_on_triton("to give Gluon's source class"):
    # Below sm_80 Triton multiplies without tensor cores. Turing's have the same layouts as sm_80's.
    TURING = compat.relabelling_source(
        80, "versionMajor = 2, versionMinor = 0", "versionMajor = 2, versionMinor = 1"
    )
    # Neighbouring threads read keys four rows apart, which without a swizzle all lie in the same banks.
    SWIZZLED_FMA = compat.relabelling_source(
        70, "vec = 1, perPhase = 1, maxPhase = 1", "vec = 4, perPhase = 4, maxPhase = 8", any_dot_size=True
    )
