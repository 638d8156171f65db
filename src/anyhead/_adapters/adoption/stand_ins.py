"""Lets programs import the other attention packages, and gives them anyhead's functions.

A package that is installed is imported as usual, and only its attention functions are replaced. This module
imports neither torch nor the adapters until such an import.
"""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

from anyhead._adapters.adoption.imports import Wrapped, found_after


class Package(NamedTuple):
    version: str  # whose interface it has. Programs parse it, so it bears no mark
    modules: dict[str, str]  # each one's adapter, whose `__all__` it gets; "" for none


PACKAGES = {
    "flash_attn": Package(
        "2.8.3",
        {
            "flash_attn": "flash_attn.interface",
            "flash_attn.flash_attn_interface": "flash_attn.interface",
            "flash_attn.bert_padding": "flash_attn.padding",
            "flash_attn.layers": "",
            "flash_attn.layers.rotary": "flash_attn.rotary",
            "flash_attn.ops": "",
            "flash_attn.ops.triton": "",
            "flash_attn.ops.triton.rotary": "flash_attn.rotary",
        },
    ),
    "flash_attn_3": Package(
        "3.0.0",
        {
            "flash_attn_interface": "flash_attn_3.interface",
            "flash_attn_3": "",
            "flash_attn_3.flash_attn_interface": "flash_attn_3.interface",
        },
    ),
    "sageattention": Package(
        "2.2.0", {"sageattention": "sageattention.functions", "sageattention.core": "sageattention.functions"}
    ),
    "xformers": Package(
        "0.0.32",
        {
            "xformers": "",
            "xformers.version": "",
            "xformers.ops": "xformers.ops",
            "xformers.ops.fmha": "xformers.ops",
            "xformers.ops.fmha.attn_bias": "xformers.biases",
        },
    ),
}
_ATTENTION = re.compile(
    r"(_wrapped)?_?flash_attn_|get_scheduler_metadata|sageattn|memory_efficient_attention"
)
# Programs use these as attributes of their parents, without an import.
_COME_WITH_THEIR_PARENT = (
    "flash_attn.flash_attn_interface", "xformers.version", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias",
)  # fmt: skip

_owners: dict[str, str] = {}  # the package of each module that anyhead stands in for


def stand_in_for(packages: Collection[str]) -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for package in packages:
        new = [name for name in PACKAGES[package].modules if name not in _owners]
        _owners.update(dict.fromkeys(new, package))
        for module in [*filter(None, map(sys.modules.get, new))]:
            _fill(module)


def stands_in_for(package: str) -> bool:
    return package in _owners.values()


def _fill(module: ModuleType) -> None:
    package = PACKAGES[_owners[module.__name__]]
    vars(module).setdefault("__version__", package.version)
    if adapter := package.modules[module.__name__]:
        own = import_module(f"anyhead._adapters.{adapter}")
        for name in own.__all__:
            if _ATTENTION.match(name) or not hasattr(module, name):
                setattr(module, name, getattr(own, name))
    for child in _COME_WITH_THEIR_PARENT:
        if child.rpartition(".")[0] == module.__name__:
            import_module(child)


class _Loader(Wrapped):
    def exec_module(self, module: ModuleType) -> None:
        with suppress(Exception):  # it was built for another torch, or another card
            super().exec_module(module)
        _fill(module)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _owners:
            return None
        if (spec := found_after(cls, name, path)) is None:
            spec = ModuleSpec(name, None, origin=__file__, is_package=True)
            spec.has_location = True
        spec.loader = cast(Any, _Loader(spec))
        return spec

    @staticmethod
    def find_distributions(context: Any) -> Iterator[object]:
        if context.path is not sys.path:  # an installer asks folder by folder, and must learn the truth
            return
        for package in dict.fromkeys(_owners.values()):
            if context.name is None or re.sub(r"[-_.]+", "_", context.name).lower() == package:
                yield from _metadata_unless_installed(package)


def _metadata_unless_installed(package: str) -> Iterator[object]:
    # At start-up this import would be slow, and would hide a program's own csv.py.
    from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder

    version, modules = PACKAGES[package]
    texts = {
        "METADATA": f"Name: {package}\nVersion: {version}\nSummary: anyhead stands in for it\n",
        "top_level.txt": "\n".join(name for name in modules if "." not in name),
    }

    class Metadata(Distribution):
        def read_text(self, filename: Any) -> str | None:
            return texts.get(filename)

        def locate_file(self, path: Any) -> Path:
            return Path(__file__).parent / path

    if not any(MetadataPathFinder.find_distributions(DistributionFinder.Context(name=package))):
        yield Metadata()
