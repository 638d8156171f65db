"""Imports point one way, and the public surface is what the docs say."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import anyhead

ROOT = Path(anyhead.__file__).parent
BELOW_ADAPTERS = {"_api", "_spec"}
# What each part may import. A new part must be given its place here.
MAY_IMPORT = {
    "_spec": set(),
    "_runtime": {"_spec"},
    "_kernels": {"_runtime", "_spec"},
    "_planning": {"_kernels", "_spec"},
    "_api": {"_planning", "_kernels", "_runtime", "_spec"},
    "_adapters/adoption": set(),  # it runs before torch is imported
    **{
        f"_adapters/{x}": BELOW_ADAPTERS
        for x in ("flash_attn", "ggml", "distributed", "flex", "vllm", "xformers")
    },
    **{
        f"_adapters/{x}": {"_adapters/flash_attn", *BELOW_ADAPTERS} for x in ("flash_attn_3", "sageattention")
    },
    "_adapters/sdpa": {"_adapters/adoption", *BELOW_ADAPTERS},
    "_adapters/diffusers": {"_adapters/sdpa", *BELOW_ADAPTERS},
    "_adapters/transformers": {"_adapters/adoption", "_adapters/flash_attn", *BELOW_ADAPTERS},
    **{name: {f"_adapters/{name}"} for name in ("distributed", "flash_attn", "ggml", "transformers")},
    "__init__": {"_adapters/adoption", "_adapters/sdpa", "_adapters/flex", "_api"},
    "_tools/bench": {"__init__", "_adapters/adoption", "transformers", "_planning", *BELOW_ADAPTERS},
    "_tools/tuning": {"_tools/bench", "_planning", "_runtime", *BELOW_ADAPTERS},
    "_tools/cli": {
        "__init__",
        "_adapters/adoption",
        "transformers",
        "_tools/tuning",
        "_tools/bench",
        "_planning",
        *BELOW_ADAPTERS,
    },
    "__main__": {"_tools/cli"},
}
PUBLIC = {
    "anyhead": "Paged Quantized adopt attention batch_invariant explain flex_attention merge "
    "override_sdpa precompile quantize scaled_dot_product_attention use_kernel varlen_attention "
    "write_cache",
    "anyhead.distributed": "ring_attention shard sharded_attention unshard",
    "anyhead.ggml": "flash_attn_ext",
    "anyhead.transformers": "QuantizedCache apply register",
}


def file_of(module):
    path = ROOT.joinpath(*module.split(".")[1:])
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def imports_of(file):
    """Those within functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (
                name if name.startswith("anyhead.") and file_of(name) else node.module for name in members
            )


IMPORTS = {file: set(imports_of(file)) for file in ROOT.rglob("*.py")}
OWN_IMPORTS = {
    file: {file_of(name) for name in names if name.split(".")[0] == "anyhead"}
    for file, names in IMPORTS.items()
}


def parts_of(file):
    return file.relative_to(ROOT).with_suffix("").parts


def layer_of(file):
    parts = parts_of(file)
    return "/".join(parts[:2]) if parts[0] in ("_adapters", "_tools") else parts[0]


def test_each_layer_imports_only_those_below_it():
    for file, imported in OWN_IMPORTS.items():
        own = layer_of(file)
        assert {*map(layer_of, imported)} <= {own, *MAY_IMPORT.get(own, ())}, file


def test_no_modules_import_one_another_in_a_circle():
    assert len([*TopologicalSorter(OWN_IMPORTS).static_order()]) == len(IMPORTS)


def test_a_kernel_is_built_from_shared_parts_and_from_no_other_kernel():
    for file in ROOT.glob("_kernels/*/**/*.py"):
        own = parts_of(file)[1]
        others = {
            "/".join(parts_of(x)[1:])
            for x in OWN_IMPORTS[file]
            if layer_of(x) == "_kernels" and parts_of(x)[1] not in (own, "common", "small")
        }
        # These leave the host's side of the backward pass, and its other launches, to bwd_portable.
        assert others <= ({"bwd_portable/launch"} if own.startswith("bwd_") else set()), file


def test_planning_knows_only_a_kernels_config():
    for file in ROOT.glob("_planning/**/*.py"):
        assert {x.name for x in OWN_IMPORTS[file] if layer_of(x) == "_kernels"} <= {"config.py"}, file


def test_triton_stays_in_the_gpu_kernels_and_its_private_names_in_one_module():
    for file, names in IMPORTS.items():
        parts, tritons = parts_of(file), {name for name in names if name.split(".")[0] == "triton"}
        if tritons:
            assert layer_of(file) in ("_kernels", "_runtime", "_tools/bench"), file
            assert "cpu" not in parts and "config" not in parts, file
        if parts == ("_runtime", "gluon"):
            assert all(re.fullmatch(r"triton\.experimental\.gluon(\.[a-z]\w+)*", name) for name in tritons)
        elif parts != ("_runtime", "compat"):
            assert tritons <= {"triton", "triton.language"}, file
            assert not re.search(
                r"triton\.(knobs|runtime|compile|backends|JITFunction)|\.metadata\.|\.params\b",
                file.read_text("utf-8"),
            ), file


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module, submodules = import_module(name), {"distributed", "flash_attn", "ggml", "transformers"}
    assert module.__all__ == PUBLIC[name].split()
    assert {name for name in vars(module) if name[0] != "_"} - submodules == {*module.__all__}
