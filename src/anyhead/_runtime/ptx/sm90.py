"""The compile options that apply the warp-specialised kernels' rewriters, in their order."""

from anyhead._runtime.gluon import GluonASTSource
from anyhead._runtime.ptx.barriers import without_spared_barriers
from anyhead._runtime.ptx.hook import with_rewriters
from anyhead._runtime.ptx.narrowing import narrowed
from anyhead._runtime.ptx.one_copy import with_one_copy
from anyhead._runtime.ptx.operand_copies import without_operand_copies
from anyhead._runtime.ptx.selects import with_joined_selects

REWRITTEN = with_rewriters(
    GluonASTSource,
    (without_operand_copies, narrowed, with_joined_selects, without_spared_barriers, with_one_copy),
)
