"""What a test's module does to the random generators as it is imported.

A new interpreter would import that module itself. A fork does not, so its seeds are noted here and set again there.
"""

import functools
import inspect
import sys
from collections.abc import Generator as Wrapper
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from rankwise.internals.generators import GENERATORS, PYTHON, Generator
from rankwise.internals.imports import after_import


@dataclass(frozen=True)
class AtImport:
    # The state after the import, of each generator that the module or its conftest.py seeded.
    seeded: dict[Generator, Any]
    # Whether it drew from an unseeded generator. All forks would hold those same numbers.
    drew_unseeded: bool

    def restore(self) -> None:
        for generator, state in self.seeded.items():
            generator.set_state(sys.modules[generator.module], state)


_AT_IMPORT = pytest.StashKey[AtImport]()


def at_import(item: pytest.Item) -> AtImport:
    module = item.getparent(pytest.Module)
    return module.stash.get(_AT_IMPORT, AtImport({}, False)) if module else AtImport({}, False)


class SeedWatcher:
    """Wraps the seeding functions until collection ends, to learn whose import calls them."""

    def __init__(self) -> None:
        # For each generator, the files that were on the stack when it was seeded.
        self.seeders: dict[Generator, set[str]] = {generator: set() for generator in GENERATORS}
        self.before: dict[Generator, Any] = {}
        self.importing = False
        self.patches: pytest.MonkeyPatch | None = pytest.MonkeyPatch()
        for generator in GENERATORS:
            after_import(generator.module, functools.partial(self._watch, generator))

    def _watch(self, generator: Generator, module: ModuleType) -> None:
        if self.patches is None:
            return
        self.before[generator] = generator.get_state(module)
        seed = getattr(module, generator.seeder)

        @functools.wraps(seed)
        def noting(*args: Any, **kwargs: Any) -> Any:
            if self.patches and any(value is not None for value in (*args, *kwargs.values())):
                # A helper's function that one test module calls seeds nothing for the others.
                callers = [frame for frame in inspect.stack(0) if frame.function == "<module>" or not self.importing]
                self.seeders[generator].update(frame.filename for frame in callers)
            return seed(*args, **kwargs)

        self.patches.setattr(module, generator.seeder, noting)
        if generator.module == "torch":
            self.patches.setattr(module.random, generator.seeder, noting)

    def stop(self) -> None:
        if self.patches:
            self.patches.undo()
            self.patches = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self.stop()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Wrapper[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self.before, self.importing = self._states(), True
        report = yield
        self.importing = False
        if report.passed and report.result:
            after = self._states()
            seeded = {g: state for g, state in after.items() if _concerns(self.seeders[g], collector)}
            # Libraries draw from Python's generator for names and ids, which no test compares.
            drew = any(after[g] != self.before[g] for g in after if g not in seeded and g is not PYTHON)
            collector.stash[_AT_IMPORT] = AtImport(seeded, drew)
        return report

    def _states(self) -> dict[Generator, Any]:
        return {generator: generator.get_state(sys.modules[generator.module]) for generator in self.before}


def _concerns(files: set[str], collector: pytest.Module) -> bool:
    """Whether one of the files is the test's module, a conftest.py above it, or a helper that it imports."""
    if not files:
        return False
    own = [collector.path, *(folder / "conftest.py" for folder in collector.path.parents)]
    if files.intersection(map(str, own)):
        return True
    # A helper runs only once, under whichever test module imports it first.
    values = vars(collector.obj).values()
    used = {inspect.getmodule(value) for value in values if inspect.ismodule(value) or inspect.isfunction(value)}
    paths = (Path(getattr(module, "__file__", None) or "") for module in used)
    root = collector.config.rootpath
    return any(str(path) in files and root in path.parents and "site-packages" not in path.parts for path in paths)
