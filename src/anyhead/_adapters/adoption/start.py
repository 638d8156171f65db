"""Arranges for each library to be adapted when the program imports it. It does not import torch."""

import os
import sys
from collections.abc import Collection, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

from anyhead._adapters.adoption.imports import after_import
from anyhead._adapters.adoption.stand_ins import PACKAGES, stand_in_for, stands_in_for

_WITHOUT = "ANYHEAD_WITHOUT"
_REPORT = "ANYHEAD_REPORT"  # its folder. If that is empty, the next process to start makes the report
_SITE = str(Path(__file__).with_name("site"))
# Importing torch may bind this thread to one of them.
FIRST_CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def offer_backends() -> None:
    """Only a program that names anyhead as its backend notices this."""
    after_import("transformers.modeling_utils", "anyhead._adapters.transformers.loading:accept_the_name")
    after_import("diffusers.models.attention_dispatch", "anyhead._adapters.diffusers.backend:register")
    after_import("diffusers.models.modeling_utils", "anyhead._adapters.diffusers.processors:reach_older_ones")


def adopt(*, report: bool = False, without: Collection[str] = ()) -> None:
    """From here on, this program and the Python processes that it starts run their attention on anyhead.

    That is what `anyhead run` does. Call it before importing what uses attention.

    Args:
        report: the program ends with a table of its calls, on stderr.
        without: of "flash_attn", "flash_attn_3", "sageattention" and "xformers", those to leave as they are.
    """
    settings = settings_for(report, without, os.environ)
    for name in filter(stands_in_for, settings[_WITHOUT].split()):
        raise ValueError(f"without has {name!r}, for which anyhead stands in already; name it the first time")
    os.environ.update(settings)
    start()


def settings_for(
    wants_report: bool, without: Collection[str], environment: Mapping[str, str]
) -> dict[str, str]:
    """What a process needs in its environment, beside what is there."""
    if not isinstance(wants_report, bool):
        raise TypeError(f"report={wants_report!r} is no bool; pass True or False")
    names = [
        str(name).lower().replace("-", "_") for name in ([without] if isinstance(without, str) else without)
    ]
    for name in names:
        if name not in PACKAGES:
            raise ValueError(
                f"without has {name!r}, for which anyhead has no stand-in; use {', '.join(PACKAGES)}"
            )
    folders = [_SITE, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    left_alone = dict.fromkeys([*environment.get(_WITHOUT, "").split(), *names])
    settings = {"PYTHONPATH": os.pathsep.join(dict.fromkeys(folders)), _WITHOUT: " ".join(left_alone)}
    return settings | ({_REPORT: environment.get(_REPORT, "")} if wants_report else {})


def start() -> None:
    """As the environment says."""
    stand_in_for([name for name in PACKAGES if name not in os.environ.get(_WITHOUT, "").split()])
    offer_backends()
    if os.environ.get(_REPORT) == "":
        os.environ[_REPORT] = import_module(f"{__package__}.report").begin_report()
    if _REPORT in os.environ:
        after_import("anyhead", _listen)
    if stands_in_for("flash_attn") or stands_in_for("flash_attn_3"):
        action = "anyhead._adapters.transformers.loading:accept_flash_attention"
        after_import("transformers.modeling_flash_attention_utils", action)
    after_import("torch.nn.attention.flex_attention", "anyhead._adapters.flex.override:install")
    after_import("anyhead", _override_sdpa)
    after_import("torch", _import_anyhead)


def _import_anyhead(torch: ModuleType) -> None:
    if "anyhead" not in sys.modules:  # or it is what imports torch
        __import__("anyhead")


def _override_sdpa(anyhead: ModuleType) -> None:
    anyhead.override_sdpa()


def _listen(anyhead: ModuleType) -> None:
    count = partial(import_module(f"{__package__}.report").count, os.environ[_REPORT])
    resolve_name("anyhead._api.dispatch.replay:tell_of_each_call")(count)
