"""The options that put hopper's rewriters to work, in their order."""

from anyhead._kernels.gluon import GluonASTSource
from anyhead._kernels.hopper.narrowing import narrowed
from anyhead._kernels.hopper.one_copy import with_one_copy
from anyhead._kernels.hopper.operand_copies import without_operand_copies
from anyhead._kernels.rewriting import with_rewriters

REWRITTEN = with_rewriters(GluonASTSource, (without_operand_copies, narrowed, with_one_copy))
