"""The runner: the checks ask it for runs, and it makes each one once."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from rankwise.audit.alignment import aligned
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.options import Options
from rankwise.audit.recording import NoSteps
from rankwise.audit.replay import rows_of_all_ranks, rows_of_rank
from rankwise.audit.results import CannotCheck
from rankwise.audit.trace.lead import Lead
from rankwise.audit.trace.spec import Feature, RunId, RunSpec
from rankwise.audit.trace.trace import Trace
from rankwise.capture.ignore import Ignored
from rankwise.judge.shard import Key
from rankwise.judge.tally import Tally
from rankwise.records.findings import TensorKind

MAX_LAUNCHES = 48
_Value = TypeVar("_Value")


class Source(Protocol):
    """Where traces come from: real runs, or a test's memory."""

    def record(self, spec: RunSpec, leads: Mapping[int | None, Lead]) -> Trace: ...
    def release(self, run: RunId) -> None: ...


class Runner:
    # The run that is audited. All reruns follow it.
    first: Trace

    def __init__(self, options: Options, source: Source) -> None:
        self.options = options
        self.ignored = Ignored(options.ignore)
        self.tally = Tally()
        self._source = source
        self._runs: dict[RunSpec, Trace | ScriptFailed | NoSteps] = {}
        self._values: dict[Callable[..., Any], Any] = {}

    def begin(self, first: Trace) -> None:
        """Audit this run, and forget what was learnt from another."""
        self.first = first
        self.tally = Tally()
        self._values.clear()

    def run(self, spec: RunSpec) -> Trace:
        """It raises `ScriptFailed` or `NoSteps`, each time that it is asked for such a run."""
        if spec not in self._runs:
            if len(self._runs) >= MAX_LAUNCHES:
                raise CannotCheck(f"the audit has reached its limit of {MAX_LAUNCHES} runs", is_needed=True)
            try:
                self._runs[spec] = self._source.record(spec, self._leads(spec))
            except (ScriptFailed, NoSteps) as failure:
                self._runs[spec] = failure
        outcome = self._runs[spec]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def rerun(self, trace: Trace, name: str, **changes: Any) -> Trace:
        """Run a trace's command again, following the first run, with these changes to its spec."""
        spec = replace(trace.spec, name=name, follows=self.first.id, steps=self.first.last_step, scouts=False)
        return self.run(replace(spec, **changes))

    def switched_off(self, trace: Trace, feature: Feature) -> Trace:
        return self.rerun(trace, f"{feature} off", disable=trace.spec.disable | {feature})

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

    def once(self, function: Callable[["Runner"], _Value]) -> _Value:
        """The value of something that several checks need."""
        if function not in self._values:
            self._values[function] = function(self)
        value: _Value = self._values[function]
        return value

    def release(self, trace: Trace) -> None:
        self._source.release(trace.id)

    def keep_only(self, *traces: Trace) -> None:
        """Free the tensors of all runs but these and the first. This is what bounds the disk."""
        kept = {self.first.id, *(trace.id for trace in traces)}
        for outcome in self._runs.values():
            if isinstance(outcome, Trace) and outcome.id not in kept:
                self.release(outcome)

    def _leads(self, spec: RunSpec) -> dict[int | None, Lead]:
        if spec.follows is None:
            return {}
        if not spec.is_reference:
            return {
                number: Lead(self.first.only_ranks([number]), rows_of_rank(r)) for number, r in self.first.ranks.items()
            }
        trace = aligned(self.first, spec.alignment)
        rows = rows_of_all_ranks(self.first)
        if not spec.parts:
            return {None: Lead(trace, replace(rows, is_for_one_rank=True))}
        parts = max(spec.parts) + 1
        return {rank: Lead(trace, replace(rows, part=part, parts=parts)) for rank, part in enumerate(spec.parts)}


def is_in_effect(feature: Feature, trace: Trace) -> bool:
    features = trace.features
    counts = {
        Feature.COMPILE: features.graphs,
        Feature.RECOMPUTE: features.recomputations,
        Feature.RANDOMNESS: features.drew,
        Feature.COMPRESSION: features.compresses,
    }
    return bool(counts[feature]) and feature not in trace.spec.disable
