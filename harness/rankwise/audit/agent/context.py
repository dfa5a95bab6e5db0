"""The context: what the agent's parts in one process share."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rankwise.audit.agent.overrides.replay import Replay
from rankwise.audit.agent.probes.randomness import OtherDraws
from rankwise.audit.agent.process import Process, rank_and_world_size
from rankwise.audit.runs import Rerun
from rankwise.audit.trace.events import Activity, Event
from rankwise.audit.trace.lead import Lead, read_lead
from rankwise.audit.trace.log import EventLog
from rankwise.audit.trace.store import Store
from rankwise.internals import training


class _InLoader(threading.local):
    """A script may fetch on a thread of its own, while another trains."""

    is_inside = False
    is_fetching = False


class Context:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.run = process.run
        self.spec = process.run.spec
        self.store = Store(self.run.tensors)
        # The step that is being taken, or was taken last.
        self.step = 0
        # Since the last call of an optimizer.
        self.activity = Activity()
        self.other_draws = OtherDraws()
        # Where the script is. What it draws in there is not replayed as rows.
        self.in_forward = False
        self.in_backward = False
        self.in_optimizer = False
        self.loader = _InLoader()
        # The loader passes that were fetched from since the last forward, and the indices of the latest batch.
        self.fresh_passes: list[int] = []
        self.latest_indices: tuple[int, ...] = ()
        # For each pass that has fed a forward: whether any of those had gradients.
        self.pass_trains: dict[int, bool] = {}
        # The names of DDP's communication hooks that the script registered.
        self.comm_hooks: set[str] = set()
        # The trained models' outermost modules, once they are known.
        self.roots: list[nn.Module] = []
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        self._module_numbers = itertools.count()
        self._logs: dict[int, EventLog] = {}
        self._leads: dict[int, Lead | None] = {}
        self._replays: dict[int, Replay] = {}

    @property
    def rank(self) -> int:
        return self.process.progress.rank if self.process.is_reporting else rank_and_world_size()[0]

    @property
    def lead(self) -> Lead | None:
        """What this rank follows, if anything. A process may learn its rank only after it has fetched a batch."""
        if not isinstance(self.spec, Rerun):
            return None
        if self.rank not in self._leads:
            self._leads[self.rank] = read_lead(self.run.lead, self.rank)
        return self._leads[self.rank]

    @property
    def replay(self) -> Replay | None:
        if not self.lead or (self.lead.rows.is_for_one_rank and rank_and_world_size()[1] > 1):
            return None
        if self.rank not in self._replays:
            self._replays[self.rank] = Replay(self.lead.rows, is_same_script=not self.spec.as_reference)
        return self._replays[self.rank]

    def is_evaluating(self) -> bool:
        """Whether gradients are off, or no part of a trained model is in training mode."""
        parts = (part for root in self.roots for part in root.modules() if not any(part.children()))
        return not torch.is_grad_enabled() or not any(part.training for part in parts)

    def write(self, event: Event) -> None:
        pid = os.getpid()
        if pid not in self._logs:  # A forked rank needs its own.
            self._logs[pid] = EventLog(self.run.own_folder())
        self._logs[pid].write(event)

    def take_activity(self) -> Activity:
        activity = self.activity
        activity.other_draws = self.other_draws.take()
        self.activity = Activity()
        return activity

    def make_module(self, original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._modules[next(self._module_numbers)] = module

    def modules(self) -> list[nn.Module]:
        """All that are alive, oldest first."""
        return list({id(module): module for module in list(self._modules.values())}.values())

    is_tracing = staticmethod(training.has_no_values)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Hide the agent's own work on tensors from the script's dispatch and function modes."""
        with self.process.own_work(), training.outside_all_modes():
            yield
