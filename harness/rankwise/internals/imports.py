"""Tell libraries from a project's own modules, and act on a module as soon as somebody imports it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankwise.system.origins import Origin, origin_of


def is_library(name: str, module: object) -> bool:
    """Whether an entry of `sys.modules` is anything but a module of the user's project."""
    if name.partition(".")[0] in ("torch", "rankwise", "__main__", "__mp_main__") or not isinstance(module, ModuleType):
        return True
    # Asking a lazy module for anything would load it.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return not file or origin_of(file) is not Origin.USER


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module: now if it is loaded, or else right after its first import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """An import hook that waits for one module."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name = name
        self.action = action
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        """Call the action once the module has run. Many libraries look a module up and do not import it."""
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.action(module)

        loader.exec_module = execute_then_act
