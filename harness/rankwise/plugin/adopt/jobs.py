"""Runs in the controller: start the ranks of the adopted test that is running, and attach their output to it."""

import contextlib
import os
import pickle
import sys
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.adopt import without_gpus
from rankwise.plugin.adopt.in_rank import ProcessCall, RunProcess
from rankwise.plugin.controller import STARTUP, Controller, live_output, report_attributes, rerun_command
from rankwise.plugin.imports import import_state_of
from rankwise.plugin.marker import TORCH_HARNESS
from rankwise.plugin.warm_up import parts_to_warm
from rankwise.ranks.job_result import JobResult, RankLog
from rankwise.ranks.pool import MAX_TIMEOUT
from rankwise.ranks.supervisor import Supervisor
from rankwise.ranks.variables import changes_between
from rankwise.records.mesh import MAX_RANKS

# A class with its own version of one of these manages its processes itself.
_PROCESS_METHODS = (
    "_start_processes",
    "_join_processes",
    "_check_return_codes",
    "join_or_run",
    "_worker_run_main_wait",
    "_ensure_processes_spawned",
)


@dataclass
class CurrentTest:
    """What is known so far of the test that is running."""

    item: pytest.Item
    # Empty if it was adopted, or else why it was not. None until that is known.
    why_not: str | None = None
    # For its reports.
    attributes: dict[str, Any] = field(default_factory=dict)
    starts_own_processes: bool = False


class AdoptedJobs:
    """What the patched methods of torch's classes call in place of starting and joining processes."""

    # It is set when a test's setup starts.
    test: CurrentTest

    def __init__(self, config: pytest.Config, controller: Controller) -> None:
        self.config = config
        self.controller = controller
        self.without_gpus = without_gpus.is_asked_for(config.option)
        self.seed = 0

    def unsupported_reason(self, cls: type, size: int) -> str | None:
        """Why a class with this many ranks cannot be adopted, or None if it can."""
        if size < 1 and self.without_gpus:
            # torch would call that a pass.
            raise unittest.SkipTest("it has one rank for each CUDA device, and so none")
        if not 0 < size <= MAX_RANKS:
            return f"it asks for {size} ranks"
        own_classes = [base for base in cls.__mro__ if base.__module__ != TORCH_HARNESS]
        overridden = [name for base in own_classes for name in _PROCESS_METHODS if name in vars(base)]
        return f"it has its own {overridden[0]}" if overridden else None

    def timeout_of(self, test_id: str) -> float:
        seconds: float = self.config.getoption("ranks_timeout") or sys.modules[TORCH_HARNESS].get_timeout(test_id)
        return min(seconds, MAX_TIMEOUT)

    @contextlib.contextmanager
    def job(
        self, calls: Sequence[ProcessCall], is_continuous: bool, environment: dict[str, str], timeout: float
    ) -> Iterator[Supervisor]:
        """A job with one rank for each call. They get `environment` and this process's path, as if spawned."""
        item = self.test.item
        devices = without_gpus.devices_for(item) if self.without_gpus else None
        task = RunProcess(tuple(map(pickle.dumps, calls)), is_continuous, os.getcwd(), devices, item.name)
        variables = changes_between(self.config.stash[STARTUP].environment, environment)
        imports = replace(import_state_of(item, with_conftests=False), variables=variables, path=tuple(sys.path))
        live = live_output(self.config)
        self.seed = self.controller.new_seed()
        job = self.controller.pool.job(
            task,
            len(calls),
            private.new_folder(self.config, "ranks"),
            timeout,
            warm=("dtensor", *parts_to_warm(item)) if "torch.distributed.tensor" in sys.modules else (),
            on_output=live,
            seed=self.seed,
            spawn=self.config.getoption("ranks_spawn"),
            imports=imports,
            adopted=True,
        )
        try:
            with job as supervisor:
                yield supervisor
        finally:
            if live:
                live.flush()

    def attach_output(self, logs: Sequence[RankLog], failing_rank: int | None = None) -> None:
        """Move the ranks' output so far into the current test's report, and count the test as adopted."""
        item = self.test.item
        for log in logs:
            for stream, data in (("stdout", log.stdout), ("stderr", log.stderr)):
                if self.config.getoption("capture") != "no":
                    item.add_report_section("call", f"{stream} rank {log.rank}", data.decode(errors="replace"))
                data.clear()
        self.test.why_not = ""
        self.test.attributes = report_attributes(logs, rerun_command(item, self.seed), failing_rank)

    def attach_result(self, result: JobResult) -> RuntimeError | None:
        """Attach the output of a job that has ended. Returns its failure as the RuntimeError that torch would raise."""
        if not result.failures:
            self.attach_output(result.logs)
            return None
        cause = result.failures[0]
        self.attach_output(result.logs, cause.rank)
        footer = [*result.secondary_failures(cause), f"rerun: {rerun_command(self.test.item, self.seed)}"]
        return RuntimeError("\n\n".join(filter(None, [cause.headline, cause.detail, "\n".join(footer)])))
