"""Tensor cores on sm_75.

Triton can still generate Turing's matrix instruction, but below sm_80 it no longer chooses the layouts
that lead to it. So the kernel is laid out for sm_80, whose layouts are the same, with no asynchronous
copies; the layouts are relabelled as Turing's; and code is generated from there, as for a Gluon kernel.
"""

from tempfile import NamedTemporaryFile
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend

from anyhead._kernels.hopper.gluon import GluonASTSource


class TuringSource(GluonASTSource):
    def hash(self) -> str:
        return f"turing-{super().hash()}"

    def make_ir(self, target: Any, options: Any, codegen_fns: Any, module_map: Any, context: Any) -> Any:
        ampere = make_backend(GPUTarget("cuda", 80, 32))
        settings = {"num_warps": options.num_warps, "num_stages": 1, "enable_fp_fusion": True}
        stages: dict[str, Any] = {}
        ampere.add_stages(stages, ampere.parse_options(settings), Language.TRITON)
        module = ASTSource.make_ir(self, target, options, codegen_fns, module_map, context)
        text = str(stages["ttgir"](stages["ttir"](module, {}), {}))
        text = text.replace("versionMajor = 2, versionMinor = 0", "versionMajor = 2, versionMinor = 1")
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(text.replace('"cuda:80"', f'"cuda:{target.arch}"'))
            file.flush()
            module = ir.parse_mlir_module(file.name, context)
        module.context = context
        return module
