"""Runs in a parent: import libraries ahead for its ranks, and tell whether they are right for a job."""

import gc
import os
import re
import sys
import threading
from collections.abc import Mapping

from rankwise.internals.cuda import cuda_forbids_fork, keep_cuda_forkable
from rankwise.internals.startup import warm_up, warm_up_torch
from rankwise.ranks.protocol import ImportState, Job, Startup
from rankwise.ranks.variables import ReadVariables, changes_between, set_environment, with_changes

# Its import changes torch: it freezes the backends' flags, for one. So it counts as a package apart.
_TORCH_TEST_HELPERS = "torch.testing._internal.common_utils"
_IMPORTS_TEST_HELPERS = re.compile(r"torch\.testing\._internal\..*(common|utils)")


def _package(module: str) -> str:
    return _TORCH_TEST_HELPERS if _IMPORTS_TEST_HELPERS.match(module) else module.partition(".")[0]


def _packages(imports: ImportState) -> set[str]:
    return set(map(_package, imports.libraries))


class Libraries:
    """The libraries that one parent has imported."""

    def __init__(self, startup: Startup, variables: ReadVariables) -> None:
        self.startup = startup
        self.variables = variables
        self.is_loaded = False
        # Why ranks cannot be forked from here, if so.
        self.spawn_reason = "fork is unsafe on macOS" if sys.platform == "darwin" else None
        self._parts: set[str] = set()
        # The packages that are here only because a test's module imports them.
        self._for_tests: set[str] = set()

    def load_torch(self) -> None:
        if self.spawn_reason:
            return
        before = dict(os.environ)
        keep_cuda_forkable()
        gc.disable()  # Imports make many objects and little garbage.
        warm_up_torch()
        self._after_imports(before)
        self.is_loaded = True

    def is_valid_for(self, imports: ImportState) -> bool:
        """Whether a fork of this process equals a new interpreter that has made these imports."""
        if not self.is_loaded:
            return True
        loaded = {name: sys.modules[name] for name in imports.libraries if name in sys.modules}
        if any(getattr(module, "__file__", None) != imports.libraries[name] for name, module in loaded.items()):
            return False
        return self._for_tests <= _packages(imports) and not self.variables.stale_in(self.environment(imports))

    def environment(self, imports: ImportState) -> dict[str, str]:
        """The environment of a rank: the controller's at startup, with what imports have set since."""
        return with_changes(self.startup.environment, {**self.variables.written, **imports.variables})

    def lacks_any_of(self, job: Job) -> bool:
        return not self._parts.issuperset((*job.imports.libraries, *job.warm))

    def load(self, job: Job) -> None:
        """Take on the job's environment and path, and import what its ranks would."""
        environment = self.environment(job.imports)
        set_environment(environment)
        sys.path[:] = self.startup.path_in(job.imports)
        parts = [part for part in (*job.imports.libraries, *job.warm) if part not in self._parts]
        if job.spawn or self.spawn_reason or not parts:
            return
        self._parts.update(parts)
        self._for_tests |= {package for package in _packages(job.imports) if package not in sys.modules}
        gc.disable()
        for part in parts:
            try:
                warm_up(part)
            except Exception as error:
                # A fork would inherit modules that are half imported. The summary of the run gives this reason.
                self.spawn_reason = f"importing torch's {part} modules ahead failed: {error!r}"
        self._after_imports(environment)

    def _after_imports(self, before: Mapping[str, str]) -> None:
        """Keep the variables that the imports have set, and find out whether forking is still safe."""
        gc.freeze()
        gc.enable()
        self.variables.written |= changes_between(before, dict(os.environ))
        if threading.active_count() > 1:
            self.spawn_reason = f"a library has started the thread {threading.enumerate()[-1].name}"
        elif cuda_forbids_fork():
            self.spawn_reason = "a library has initialised CUDA"
