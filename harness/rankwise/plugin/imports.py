"""Runs in the controller: what a test's ranks inherit from collection, and which libraries their parents may hold."""

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

from rankwise.internals.imports import is_library
from rankwise.ranks.protocol import ImportState
from rankwise.ranks.variables import changes_between

_IMPORT_STATE = pytest.StashKey[ImportState]()


class ImportWatcher:
    """The plugin that records what collecting each module does to the environment and to `sys.path`.

    A test's ranks get the variables that a `conftest.py` or its own module has set, and no other module's.
    """

    def __init__(self) -> None:
        self._shared: dict[str, str | None] = {}
        self._last_seen = dict(os.environ)

    def _take_changes(self) -> dict[str, str | None]:
        before = self._last_seen
        self._last_seen = dict(os.environ)
        return changes_between(before, self._last_seen)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self._shared |= self._take_changes()
        report = yield
        collector.stash[_IMPORT_STATE] = ImportState(self._shared | self._take_changes(), tuple(sys.path))
        return report


def import_state_of(item: pytest.Item, with_conftests: bool = True) -> ImportState:
    """The variables, path and libraries that a test's ranks start with."""
    module = item.getparent(pytest.Module)
    if module is None:
        return ImportState()
    plugins = item.config.pluginmanager.get_plugins() if with_conftests else ()
    conftests = [each for each in plugins if Path(getattr(each, "__file__", None) or "").name == "conftest.py"]
    above = [each for each in conftests if Path(each.__file__).parent in module.path.parents]
    above.sort(key=lambda conftest: len(conftest.__file__))
    return replace(module.stash.get(_IMPORT_STATE, ImportState()), libraries=_libraries_of(*above, module.obj))


@functools.cache
def _libraries_of(*modules: ModuleType) -> dict[str, str | None]:
    """The libraries that these modules import, directly or through the project's other modules, with their files.

    One that is missed only costs time.
    """
    # A test may itself be installed, and its package is then no library to it.
    own_packages = {module.__name__.partition(".")[0] for module in modules} - {"torch"}
    found: dict[str, str | None] = {"torch": sys.modules["torch"].__file__}
    seen = {module.__name__ for module in modules}
    waiting = list(modules)
    for importer in waiting:
        for name in _imported_by(importer):
            if name not in seen and (module := sys.modules.get(name)):
                seen.add(name)
                package = name.partition(".")[0]
                if package in own_packages or not is_library(name, module):
                    waiting.append(module)
                elif package not in sys.stdlib_module_names and package != "__main__":
                    found[name] = getattr(module, "__file__", None)
    return found


@functools.cache
def _imported_by(module: ModuleType) -> list[str]:
    """The names of the modules that a module may have imported."""
    try:
        tree = ast.parse(Path(module.__file__ or "").read_bytes())
    except (AttributeError, OSError, SyntaxError, ValueError):
        return []
    names = list(_named_in(tree, module.__package__ or ""))
    # For `importorskip`, and for packages that import a name's module only when it is asked for.
    for value in list(vars(module).values()):
        if issubclass(type(value), ModuleType):
            names.append(value.__name__)
        elif issubclass(type(value), type | FunctionType):
            names.append(str(value.__module__))
    return names


def _named_in(node: ast.AST, package: str) -> Iterator[str]:
    """The modules and names in the import statements that run when a module is imported."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom) and child.level <= len(package.split(".")) * bool(package):
            origin = importlib.util.resolve_name("." * child.level + (child.module or ""), package)
            yield from (origin, *(f"{origin}.{alias.name}" for alias in child.names))
        elif isinstance(child, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _named_in(child, package)
