"""Runs in a rank: the stages of a trial, and the verdict on each of its calls."""

import functools
import itertools
import shutil
import statistics
import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise.internals import caches, distributed, dynamo
from rankwise.internals.declines import is_declined
from rankwise.internals.lockstep import Lockstep
from rankwise.judge.shard import Key, Shard
from rankwise.judge.yardstick import ShardStats
from rankwise.operators.engine.reference import PlainResults
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.parity.errors import describe_error, torch_frames
from rankwise.parity.runs.devices import Device
from rankwise.ranks.rank_context import RankContext
from rankwise.records.findings import ranks_in
from rankwise.records.verdict import Stage

T = TypeVar("T")


@dataclass(frozen=True)
class StageStarted:
    """Tells the controller what was running, should the ranks be lost."""

    stage: Stage
    in_second_launch: bool = False


class TrialRunner:
    """A trial's handle on the ranks. Its methods are collectives, and give every rank the same outcome.

    A trial starts in the `parallel` stage, and hands each call to `judge`. If all pass, it gives `compiled` a function
    that does the same with the compiler. Collectives are held in lockstep, so the ranks outlive any exception.
    """

    def __init__(self, context: RankContext, options: OpsOptions) -> None:
        self.context = context
        self.options = options
        self.device = context.device
        self.lockstep = Lockstep()
        self.stage: Stage = "parallel"
        # Also False while a fault of the parallel stage is reduced.
        self.compiles = options.backend is not None
        self._graphs_executed = 0
        self._has_idle_call = False
        self._folders = (context.config.scratch / f"trial-{number}" for number in itertools.count())
        self._made: dict[Hashable, Any] = {}

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        names, sizes = zip(*self.options.mesh.axes, strict=True)
        return dist.init_device_mesh(self.device.type, sizes, mesh_dim_names=names)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make something that trials share, such as process groups, which are never freed."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def enter(self, stage: Stage, in_second_launch: bool = False) -> None:
        self.stage = stage
        self.context.limit_time(self.options.timeout)
        self.tell(StageStarted(stage, in_second_launch))

    def tell(self, message: object) -> None:
        if self.context.config.rank == 0:
            self.context.send(message)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.context.config.world_size
        dist.all_gather_object(values, value, self.lockstep.side)
        return values

    def judge(self, compute: Callable[[], Mapping[Key, Any]], reference: PlainResults, is_call: bool = True) -> Outcome:
        """Hold the results of `compute` against the reference. When compiled, a call must execute a graph."""
        shards: list[Shard] = []
        stats: list[ShardStats] = []
        error = None
        graphs_before = self._graphs_executed
        try:
            shards = reference.shards(compute())
            stats = reference.stats(shards, with_noise=False)
        except Exception as raised:
            # A rank that Lockstep has stopped has no error of its own.
            error = None if self.lockstep.has_stopped else self._outcome_of(raised)
        self._has_idle_call |= is_call and self._graphs_executed == graphs_before
        difference = self.lockstep.finish()
        reports = self.all_gather((error, stats))
        if errors := {rank: outcome for rank, (outcome, _) in enumerate(reports) if outcome}:
            return _common_error(errors, len(reports))
        if difference:
            return Outcome("error", self.stage, message=f"{COLLECTIVES_DIFFER}\n{difference}")
        if not reference.findings([each for _, each in reports]):
            return Outcome("pass", self.stage)
        if findings := reference.findings(self.all_gather(reference.stats(shards, with_noise=True))):
            return Outcome("mismatch", self.stage, ranks=ranks_in(findings), findings=tuple(findings))
        return Outcome("pass", self.stage, needed_noise=True)

    def compiled(self, launch: Callable[[], Outcome], with_second_launch: bool) -> Outcome:
        """Run the compiled stage. For a second launch, it starts on empty graph caches, as its script does."""
        config = self.context.config
        if not with_second_launch:
            return self._launch(launch, config.scratch / f"graphs-{config.rank}")
        shared = next(self._folders)
        first, second = (shared / name / str(config.rank) for name in ("first", "second"))
        outcome = self._launch(launch, first)
        left = sorted(first.parent.glob("*"))
        if outcome.kind == "pass" and any(self.all_gather(caches.keys_collide(left))):
            caches.fill_for_second_launch(second, first, left)
            if (again := self._launch(launch, second, in_second_launch=True)).is_fault:
                outcome = replace(again, where=f"{again.where}, in a second launch", in_second_launch=True)
        for folder in (first, second):
            shutil.rmtree(folder, ignore_errors=True)
        return outcome

    def _launch(self, launch: Callable[[], Outcome], graph_caches: Path, in_second_launch: bool = False) -> Outcome:
        self.enter("compiled", in_second_launch)
        distributed.clear_sharding_cache()
        self._has_idle_call = False

        def count(*_: object) -> None:
            self._graphs_executed += 1

        with dynamo.strict_compiler(graph_caches), dynamo.watching_graphs(lambda _: None, count):
            outcome = launch()
        if outcome.kind == "pass" and any(self.all_gather(self._has_idle_call)):
            return Outcome("unsupported", "compiled", message="a call executed no graph")
        return outcome

    def _outcome_of(self, error: Exception) -> Outcome:
        return Outcome(
            "unsupported" if is_declined(error) else "error",
            self.stage,
            message=describe_error(error)[:2000],
            detail="".join(traceback.format_exception(error, limit=-8))[-6000:],
            frames=torch_frames(error),
            raised_in=_raised_in(error),
            needs_new_ranks=Device(self.device).is_lost(),
        )


def _common_error(errors: dict[int, Outcome], world_size: int) -> Outcome:
    """The outcome for all ranks, if any has raised. Only what all of them decline is unsupported."""
    first = max(errors.values(), key=lambda outcome: outcome.is_fault)
    is_lost = any(outcome.needs_new_ranks for outcome in errors.values())
    is_declined_by_all = len(errors) == world_size and not first.is_fault and not is_lost
    kind = first.kind if is_declined_by_all else "error"
    return replace(first, kind=kind, ranks=tuple(errors), needs_new_ranks=is_lost)


def _raised_in(error: BaseException) -> str:
    """torch's innermost function. Where a stack overflows is chance, so of that it is the most frequent one."""
    inner = dynamo.first_cause(error)
    frames = [frame for frame in traceback.extract_tb(inner.__traceback__) if "/torch/" in frame.filename]
    places = [f"{frame.filename.rpartition('/torch/')[2]}:{frame.name}" for frame in frames]
    # These two only pass on a call or a check.
    places = [place for place in places if not place.startswith(("_ops.py", "__init__.py"))] or ["the program"]
    return statistics.mode(places) if isinstance(inner, RecursionError) else places[-1]
