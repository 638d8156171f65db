"""Acts on other libraries' modules as they are imported. It imports none of them, and not torch."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, cast

Action = Callable[[ModuleType], None] | str  # or the name of one, as "module:function"

_asked: set[tuple[str, Action]] = set()
_waiting: dict[str, list[Action]] = {}


def after_import(name: str, action: Action) -> None:
    """Calls `action` with the module, once. That is at once if it has been imported."""
    if (name, action) in _asked:
        return
    _asked.add((name, action))
    if module := sys.modules.get(name):
        return _act(action, module)
    _waiting.setdefault(name, []).append(action)
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def found_after(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the import would find without this finder."""
    finders: list[Any] = sys.meta_path
    specs = (x.find_spec(name, path) for x in finders[finders.index(finder) + 1 :] if hasattr(x, "find_spec"))
    return next(filter(None, specs), None)


class Wrapped:
    """A loader, of which a subclass changes how the module runs. The module then has its own loader back."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.usual: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.usual and self.usual.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        if self.usual and module.__spec__:
            module.__loader__ = module.__spec__.loader = self.usual
            self.usual.exec_module(module)


class _Watched(Wrapped):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            _act(action, module)


class _Watcher:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in _waiting and (spec := found_after(cls, name, path)) and spec.loader:
            spec.loader = cast(Any, _Watched(spec))
            return spec
        return None


def _act(action: Action, module: ModuleType) -> None:
    """A release that anyhead does not know must still import."""
    try:
        (resolve_name(action) if isinstance(action, str) else action)(module)
    except (AttributeError, ImportError, KeyError, TypeError) as failure:
        warnings.warn(f"anyhead cannot adapt {module.__name__}: {failure!r}; upgrade anyhead", stacklevel=2)
