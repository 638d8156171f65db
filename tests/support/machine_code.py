"""Dumps the assembly of a sample of every kernel: python tests/support/machine_code.py FOLDER [TARGET]

It has no line information, so two folders differ only where the code does. It needs no GPU.
"""

import os
import sys
from pathlib import Path

from compiling import machine_code, shapes

from anyhead._api.dispatch import backward, forward
from anyhead._runtime.compiler import compile_variant
from anyhead._spec.target import target_named


def dump(folder, target, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        side = backward if name.startswith("backward") else forward
        for index, launch in enumerate(side.planned_launches(shapes()[name][0], target)):
            built = compile_variant(launch.variant(), target).asm
            text = built["amdgcn"] if target.vendor == "amd" else machine_code(built["cubin"])
            (
                folder / f"{name} {index} {launch.kernel.__name__}".replace("/", " ").replace(" ", "-")
            ).write_text(text)


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    folder, target = [*sys.argv[1:], "sm_90"][:2]
    dump(
        Path(folder),
        target_named(target),
        [name for name in shapes() if "forced" not in name and "Gluon" not in name],
    )
