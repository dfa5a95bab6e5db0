"""Runs in a rank: one program on plain tensors, on DTensors in eager, and compiled. All ranks get the same outcome."""

import contextlib
import functools
import itertools
import shutil
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.capture.live import shards_of
from rankwise.internals import caches, distributed, dynamo
from rankwise.internals.declines import is_declined
from rankwise.internals.lockstep import Lockstep
from rankwise.judge.baseline import Baseline, ShardStats
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import ABSENT, Key, Shard
from rankwise.operators.comparing import LEAST_SIZE
from rankwise.operators.messages import StageStarted
from rankwise.operators.options import Options
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.operators.placing import placements_of
from rankwise.operators.programs.program import TENSORS, Call, Program
from rankwise.operators.programs.reduction import Search
from rankwise.operators.programs.runtime import IMPORTS, build_module, run_call
from rankwise.operators.tasks import unknown_backend
from rankwise.parity.errors import describe_error, torch_frames
from rankwise.ranks.rank_context import RankContext
from rankwise.records.findings import Finding, TensorKind
from rankwise.records.verdict import Stage

Results = dict[Key, torch.Tensor]
# More than float64's rounding leaves of a value that is zero in exact arithmetic. Inputs are of order 1.
NOISE = 1e-10
_MODULE_NUMBERS = itertools.count()


@dataclass(frozen=True)
class RunSearches:
    """The task that takes each search to its end. The first rank notes every outcome."""

    searches: Sequence[Search]
    options: Options

    def __call__(self, context: RankContext) -> None:
        warnings.simplefilter("ignore")
        context.init_process_group()
        if refusal := unknown_backend(self.options.backend):
            context.send(refusal)
            return
        runner = ProgramRunner(context, self.options)
        for search in self.searches:
            while program := search.candidate:
                outcome = runner.run(program)
                search.record(outcome)
                if context.config.rank == 0:
                    context.send(outcome)


class ProgramRunner:
    def __init__(self, context: RankContext, options: Options) -> None:
        self.context = context
        self.options = options
        self.axes, sizes = zip(*options.mesh.axes, strict=True)
        self.mesh = dist.init_device_mesh(context.device.type, sizes, mesh_dim_names=self.axes)
        self.lockstep = Lockstep()
        self._numbers = itertools.count()

    def run(self, program: Program) -> Outcome:
        self._enter("parallel")
        plain = self._caller(program, is_distributed=False)
        expected = [plain(call) for call in program.calls]
        eager = self._stage("parallel", program, self._caller(program), expected)
        return self._compiled(program, expected) if eager.kind == "pass" else eager

    def _enter(self, stage: Stage) -> None:
        self.context.limit_time(self.options.timeout)
        distributed.clear_sharding_cache()
        if self.context.config.rank == 0:
            self.context.send(StageStarted(stage))

    def _compiled(self, program: Program, expected: list[Results]) -> Outcome:
        """With graph caches of its own, since its script has no earlier program either."""
        shared = self.context.config.scratch / f"program-{next(self._numbers)}"
        first, second = (shared / launch / str(self.context.config.rank) for launch in ("first", "second"))
        outcome = self._launch(program, expected, first)
        left = sorted(first.parent.glob("*"))
        if outcome.kind == "pass" and any(self._all_gather(caches.keys_collide(left))):
            caches.fill_for_second_launch(second, first, left)
            again = self._launch(program, expected, second)
            if again.is_fault:
                outcome = replace(again, where=f"{again.where}, in a second launch", in_second_launch=True)
        for folder in (first, second):
            shutil.rmtree(folder, ignore_errors=True)
        return outcome

    def _launch(self, program: Program, expected: list[Results], graph_caches: Path) -> Outcome:
        self._enter("compiled")
        compiler = functools.partial(torch.compile, backend=self.options.backend, dynamic=program.dynamic)
        executed: list[dynamo.Graph] = []
        graphs_in_calls: list[int] = []

        def counting(call: Call) -> Results:
            executed.clear()
            results = compiled(call)
            graphs_in_calls.append(len(executed))
            return results

        with (
            dynamo.strict_compiler(graph_caches),
            dynamo.watching_graphs(lambda _: None, lambda graph, _: executed.append(graph)),
        ):
            compiled = self._caller(program, compiler=compiler)
            outcome = self._stage("compiled", program, counting, expected)
        if outcome.kind == "pass" and not all(self._all_gather(all(graphs_in_calls))):
            return Outcome("unsupported", "compiled", message="a call executed no graph")
        return outcome

    def _caller(
        self, program: Program, is_distributed: bool = True, compiler: Callable[..., Any] | None = None
    ) -> Callable[[Call], Results]:
        """A new copy of the program and its modules."""
        columns = program.calls[0].columns
        modules = {name: build_module(name, columns, self.mesh, is_distributed) for name in program.modules}
        names = _define(program, {"mesh": self.mesh, "tp": self.mesh[self.axes[-1]], **modules})
        function = names["program" if is_distributed else "plain"]
        around_backward: Any = contextlib.nullcontext
        if compiler:
            function = compiler(function)
        if compiler and program.compiled_autograd:
            around_backward = functools.partial(dynamo.compiled_autograd, compiler)

        def run(call: Call) -> Results:
            placed = dict(zip(TENSORS, map(placements_of, call.placements), strict=True)) if is_distributed else None
            size = call.rows, call.columns
            results = run_call(function, modules, self.mesh, size, placed, call.backward, around_backward)
            return {Key(TensorKind(kind), name): value for (kind, name), value in results.items()}

        return run

    def _stage(
        self, stage: Stage, program: Program, run: Callable[[Call], Results], expected: list[Results]
    ) -> Outcome:
        for number, (call, reference) in enumerate(zip(program.calls, expected, strict=True), 1):
            if outcome := self._failure(stage, functools.partial(run, call), reference):
                return replace(outcome, where=f"call {number}", call=number)
        return Outcome("pass", stage, ran_backward=any(call.backward for call in program.calls))

    def _failure(self, stage: Stage, compute: Callable[[], Results], expected: Results) -> Outcome | None:
        error: Exception | None = None
        pieces: list[Shard] = []
        try:
            for key, value in compute().items():
                pieces += _pieces(key, value, expected.get(key))
        except Exception as raised:
            error = raised
        # A rank that Lockstep has stopped has no error of its own.
        own = _outcome_of(error, stage) if error and not self.lockstep.has_stopped else None
        difference = self.lockstep.finish()
        reports = self._all_gather((own, [] if error else _shares(pieces, expected)))
        errors: dict[int, Outcome] = {rank: outcome for rank, (outcome, _) in enumerate(reports) if outcome}
        if errors:
            # Only what all ranks refuse is declined.
            is_refusal = len(errors) == len(reports) and not any(outcome.is_fault for outcome in errors.values())
            first = max(errors.values(), key=lambda outcome: outcome.is_fault)
            return replace(first, kind="unsupported" if is_refusal else "error", ranks=tuple(errors))
        if difference:
            return Outcome("error", stage, message=f"{COLLECTIVES_DIFFER}\n{difference}")
        comparison = compare([shares for _, shares in reports], None, least_size=LEAST_SIZE, all_shared=True)
        if findings := [finding for finding in findings_in(comparison) if not _is_rounding(finding)]:
            ranks = tuple(sorted({rank for finding in findings for rank in finding.ranks}))
            return Outcome("mismatch", stage, ranks=ranks, findings=tuple(findings))
        return None

    def _all_gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.context.config.world_size
        dist.all_gather_object(values, value, self.lockstep.side)
        return values


def _define(program: Program, given: dict[str, Any]) -> dict[str, Any]:
    """Run its source in a new module. Dynamo imports a function's module by name, and remembers what it got."""
    module = ModuleType(f"random_program_{next(_MODULE_NUMBERS)}")
    sys.modules[module.__name__] = module
    names = vars(module)
    names.update(given)
    exec("\n".join([IMPORTS, program.source, program.plain_source]), names)
    return names


def _outcome_of(error: Exception, stage: Stage) -> Outcome:
    """The compiler declines nothing: eager has taken the same call, and Dynamo may break the graph where it must."""
    detail = "".join(traceback.format_exception(error, limit=-8))
    return Outcome(
        "unsupported" if stage == "parallel" and is_declined(error) else "error",
        stage,
        message=describe_error(error)[:2000],
        detail=detail[-6000:],
        frames=torch_frames(error),
        raised_in=_raised_in(error),
    )


def _raised_in(error: BaseException) -> str:
    """torch's innermost function. Where a stack overflows is chance, so of that it is the most frequent one."""
    inner = dynamo.first_cause(error)
    frames = [frame for frame in traceback.extract_tb(inner.__traceback__) if "/torch/" in frame.filename]
    places = [f"{frame.filename.rpartition('/torch/')[2]}:{frame.name}" for frame in frames]
    # These two only pass on a call or a check.
    places = [place for place in places if not place.startswith(("_ops.py", "__init__.py"))] or ["the program"]
    return statistics.mode(places) if isinstance(inner, RecursionError) else places[-1]


def _is_rounding(finding: Finding) -> bool:
    """The rule also suspects a scaled tensor whose error it allows. In float64 that is noise, scaled by chance."""
    return finding.error is not None and finding.allowed is not None and finding.error <= finding.allowed


def _pieces(key: Key, value: torch.Tensor, expected: torch.Tensor | None) -> list[Shard]:
    if expected is not None and value.shape != expected.shape:
        return [Shard(key, torch.empty(0), tuple(value.shape), (0,))]  # To gather it could crash.
    return shards_of(key, distributed.local_shard(value))


def _shares(pieces: list[Shard], expected: Results) -> list[ShardStats]:
    working = {key: value.detach() for key, value in expected.items()}
    baseline = Baseline(working, {key: value + NOISE for key, value in working.items()}, agrees_with=("working",))
    present = {piece.key for piece in pieces}
    absent = [Shard(key, ABSENT) for key in expected if key not in present]
    return [baseline.stats(piece, None) for piece in (*pieces, *absent)]
