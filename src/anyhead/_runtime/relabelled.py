"""Layouts that Triton can generate code for on NVIDIA's cards, but does not choose.

Triton lays the kernel out; some layouts are relabelled in its text; and code is generated from there,
as for a Gluon kernel. There are no asynchronous copies, which the cards in question lack.
"""

from tempfile import NamedTemporaryFile
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend

from anyhead._runtime.gluon import GluonASTSource


class _RelabelledSource(GluonASTSource):
    laid_out_for: int
    old: str
    new: str

    def hash(self) -> str:
        return f"{self.laid_out_for}-{self.old}-{self.new}-{super().hash()}"

    def make_ir(self, target: Any, options: Any, codegen_fns: Any, module_map: Any, context: Any) -> Any:
        backend = make_backend(GPUTarget("cuda", self.laid_out_for, 32))
        settings = {"num_warps": options.num_warps, "num_stages": 1, "enable_fp_fusion": True}
        stages: dict[str, Any] = {}
        backend.add_stages(stages, backend.parse_options(settings), Language.TRITON)
        module = ASTSource.make_ir(self, target, options, codegen_fns, module_map, context)
        text = str(stages["ttgir"](stages["ttir"](module, {}), {})).replace(self.old, self.new)
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(text.replace(f'"cuda:{self.laid_out_for}"', f'"cuda:{target.arch}"'))
            file.flush()
            module = ir.parse_mlir_module(file.name, context)
        module.context = context
        return module


class TuringSource(_RelabelledSource):
    """Below sm_80 Triton multiplies without tensor cores. Turing's have the same layouts as sm_80's."""

    laid_out_for = 80
    old, new = "versionMajor = 2, versionMinor = 0", "versionMajor = 2, versionMinor = 1"


class SwizzledFmaSource(_RelabelledSource):
    """Neighbouring threads read keys four rows apart, which unswizzled all lie in the same banks."""

    laid_out_for = 70
    old, new = "vec = 1, perPhase = 1, maxPhase = 1", "vec = 4, perPhase = 4, maxPhase = 8"

    def make_ir(self, target: Any, options: Any, codegen_fns: Any, module_map: Any, context: Any) -> Any:
        any_size = {"min_dot_size": lambda *types: (1, 1, 1)}  # Triton's limit is that of tensor cores
        return super().make_ir(target, options, codegen_fns | any_size, module_map, context)
