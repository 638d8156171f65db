"""Python runs this as it starts, in each process that has this folder on its PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_HERE = Path(__file__).parent


def _adopt_lazily() -> None:
    """`anyhead` itself would import torch, which a program may never need, or may first want to configure."""
    for part in ("imports", "stand_ins", *["report"] * ("ANYHEAD_REPORT" in os.environ), "start"):
        name = f"anyhead._adapters.adoption.{part}"
        spec = spec_from_file_location(name, _HERE.parent / f"{part}.py")
        assert spec and spec.loader
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
    module.start()


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if Path(folder).parts[-3:] != _HERE.parts[-3:]]  # of any anyhead
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_hidden_one()
finally:
    if find_spec("anyhead"):  # a child may be the Python of another environment
        _adopt_lazily()
