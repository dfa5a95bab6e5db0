"""The runner: the checks ask it for runs, and it makes each one once."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, Protocol, TypeVar

from rankwise.audit.causes import Obstacle
from rankwise.audit.data.replay import rows_of_all_ranks, rows_of_rank
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.limits import MAX_RUNS, RUNS_AFTER_A_FAULT
from rankwise.audit.options import AuditOptions
from rankwise.audit.recording import NoSteps
from rankwise.audit.results import CannotCheck, Problem, cannot_tell
from rankwise.audit.runs import Compared, Confirm, Feature, Noise, Rerun, RunId, RunSpec
from rankwise.audit.trace.aligned import aligned
from rankwise.audit.trace.lead import Lead
from rankwise.audit.trace.trace import Trace
from rankwise.capture.ignore import Ignored
from rankwise.judge.shard import Key
from rankwise.judge.tally import Tally
from rankwise.records.findings import TensorKind

_Value = TypeVar("_Value")


class TraceSource(Protocol):
    """Where traces come from: real runs, or a test's memory."""

    def record(self, spec: RunSpec, leads: Mapping[int | None, Lead]) -> Trace: ...
    def release(self, run: RunId) -> None: ...


class Runner:
    # The run that is audited. All reruns follow it.
    first: Trace

    def __init__(
        self, options: AuditOptions, source: TraceSource, tell: Callable[[str], None] = lambda text: None
    ) -> None:
        """`tell` gets what the user should know before the verdict."""
        self.options = options
        self.tell = tell
        self.ignored = Ignored(options.ignore)
        self.tally = Tally()
        self._source = source
        self._runs: dict[RunSpec, Trace | ScriptFailed | NoSteps] = {}
        self._values: dict[tuple[object, ...], Any] = {}
        self._made = 0
        self._max_runs = MAX_RUNS
        self._has_fault = False

    def begin(self, first: Trace) -> None:
        """Audit this run, and forget what was learnt from another."""
        self.first = first
        self.tally = Tally()
        self._values.clear()

    def run(self, spec: RunSpec) -> Trace:
        """The trace of that run. If it fails, each call raises its `ScriptFailed` or `NoSteps` again."""
        if spec not in self._runs:
            if self._made >= self._max_runs:
                raise CannotCheck(cannot_tell(Obstacle.RUN_LIMIT, runs=self._max_runs))
            self._made += 1
            try:
                self._runs[spec] = self._source.record(spec, self._leads(spec))
            except (ScriptFailed, NoSteps) as failure:
                self._runs[spec] = failure
        outcome = self._runs[spec]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def rerun(self, trace: Trace, kind: type[Rerun], name: str, **own: Any) -> Trace:
        """Launch a trace's command again as that kind of run, with these fields of its own."""
        launch = {each.name: getattr(trace.spec, each.name) for each in fields(RunSpec)}
        launch |= {"name": name, "steps": self.first.last_step, **own}
        return self.run(kind(follows=self.first.id, **launch))

    def accepts(self, problem: Problem) -> bool:
        return problem.cause in self.options.accept

    def announce(self, problem: Problem) -> None:
        """Tell the first fault at once, and let few runs follow it."""
        if not (self._has_fault or self.accepts(problem) or (problem.may_be_the_cut and self.first.spec.cut)):
            self._has_fault = True
            self._max_runs = min(self._max_runs, self._made + RUNS_AFTER_A_FAULT)
            left = self._max_runs - self._made
            self.tell(f"mismatch: {problem.what}\nat most {left} runs follow, for its place and the other checks")

    def switched_off(self, trace: Trace, feature: Feature) -> Trace:
        return self.rerun(trace, Compared, f"{feature} off", disable=trace.spec.disable | {feature})

    def without(self, *features: Feature) -> Trace:
        """The command with each of these off, as far as it is in effect and the script runs without it."""
        trace = self.first
        for feature in features:
            if is_in_effect(feature, trace):
                with contextlib.suppress(ScriptFailed, NoSteps):
                    trace = self.switched_off(trace, feature)
        return trace

    def ignores_parameter(self, name: str) -> bool:
        """Whether `--ignore` leaves out its weight or its gradient."""
        return any(self.ignored.covers(Key(kind, name)) for kind in (TensorKind.WEIGHT, TensorKind.GRAD))

    def once(self, function: Callable[..., _Value], *args: object) -> _Value:
        """The value of `function(runner, *args)`, which several checks need."""
        if (function, *args) not in self._values:
            self._values[function, *args] = function(self, *args)
        value: _Value = self._values[function, *args]
        return value

    def release(self, trace: Trace) -> None:
        self._source.release(trace.id)
        if isinstance(trace.spec, Noise | Confirm):  # These are of no use without their tensors.
            del self._runs[trace.spec]

    def keep_only(self, *traces: Trace) -> None:
        """Free the tensors of all runs but these and the first. This is what bounds the disk."""
        kept = {self.first.id, *(trace.id for trace in traces)}
        for outcome in list(self._runs.values()):
            if isinstance(outcome, Trace) and outcome.id not in kept:
                self.release(outcome)

    def _leads(self, spec: RunSpec) -> dict[int | None, Lead]:
        if not isinstance(spec, Rerun):
            return {}
        if not spec.as_reference:
            return {
                number: Lead(self.first.only_ranks([number]), rows_of_rank(r)) for number, r in self.first.ranks.items()
            }
        trace = aligned(self.first, spec.alignment)
        rows = rows_of_all_ranks(self.first)
        if not (shares := spec.as_reference.parts):
            return {None: Lead(trace, replace(rows, is_for_one_rank=True))}
        parts = max(shares) + 1
        return {rank: Lead(trace, replace(rows, part=part, parts=parts)) for rank, part in enumerate(shares)}


def is_in_effect(feature: Feature, trace: Trace) -> bool:
    features = trace.features
    counts = {
        Feature.COMPILE: features.graphs,
        Feature.RECOMPUTE: features.recomputations,
        Feature.RANDOMNESS: features.drew,
        Feature.COMPRESSION: features.compresses,
    }
    return bool(counts[feature]) and feature not in trace.spec.disable
