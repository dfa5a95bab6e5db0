"""Runs in a rank: one trial on DTensors, judged against the plain operator. All ranks get the same outcome."""

import functools
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rankwise.capture.live import shards_of
from rankwise.internals import distributed, dynamo
from rankwise.internals.declines import declining_plain_operands, is_declined
from rankwise.judge.baseline import Baseline, ShardStats
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import ABSENT, Key, Shard, Value
from rankwise.operators.options import Options
from rankwise.operators.outcome import Outcome
from rankwise.operators.placing import place, placements_of, shard_gradients
from rankwise.operators.plain import (
    Expected,
    Function,
    Values,
    as_value,
    expected_of,
    function_of,
    gradients_of,
    loss_terms,
    outputs_of,
)
from rankwise.operators.sample import Sample, tensor_name
from rankwise.operators.trials import Trial
from rankwise.parity.errors import describe_error
from rankwise.parity.programs.devices import Device
from rankwise.ranks.rank_context import RankContext
from rankwise.records.findings import Finding, TensorKind
from rankwise.records.verdict import Stage

# A tensor that is zero in exact arithmetic is held against this size. Samples are of order 1.
LEAST_SIZE = 1e-4
_NO_BACKWARD = "gradients, for torch declines the backward"


@dataclass(frozen=True)
class Raised:
    """A rank says this at once. If it raised alone, its peers may never come out of a collective."""

    outcome: Outcome


@dataclass(frozen=True)
class Entered:
    stage: Stage


@dataclass(frozen=True)
class _Report:
    error: Outcome | None
    shares: list[ShardStats]
    collectives: list[int]
    # Whether a kernel has ended this rank's CUDA context.
    lost_device: bool


class _Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Bench:
    def __init__(self, context: RankContext, options: Options, patience: float) -> None:
        """A rank that has an error waits `patience` seconds for the others, or ten times that while they compile."""
        self.context, self.options, self.patience = context, options, patience
        names, sizes = zip(*options.mesh.axes, strict=True)
        self.mesh = dist.init_device_mesh(context.device.type, sizes, mesh_dim_names=names)
        self.own_group = dist.new_group(backend="gloo")
        self.stage: Stage = "parallel"

    def run(self, trial: Trial) -> Outcome:
        eager = self._eager(trial)
        if eager.kind != "pass" or not self.options.backend:
            return eager
        compiled = self._compiled(trial)
        if compiled.kind == "error" and not compiled.parted and _NO_BACKWARD in eager.unjudged:
            return replace(compiled, kind="unsupported")  # The compiler traces the backward along with the forward.
        return replace(compiled, ran_backward=compiled.ran_backward or eager.ran_backward)

    def _eager(self, trial: Trial) -> Outcome:
        outcome = self._stage("parallel", trial, function_of(trial.samples[0]))
        if outcome.kind != "error" or outcome.parted:
            return outcome
        trial = trial.with_randomness()  # That mode would hide the operators from this one.
        with declining_plain_operands() as declined:
            again = self._stage("parallel", trial, function_of(trial.samples[0]))
        return again if all(self.gather(bool(declined))) else replace(outcome, parted=again.parted)

    def inputs(self, trial: Trial, sample: Sample) -> list[DTensor]:
        return [place(t, self.mesh, placements_of(p)) for t, p in zip(sample.tensors, trial.placements, strict=True)]

    def _compiled(self, trial: Trial) -> Outcome:
        options, executed = self.options, []
        # The compiler does not run under the mode that switches randomness off.
        trial = trial.with_randomness()
        distributed.clear_sharding_cache()
        caches = self.context.config.scratch / f"graphs-{self.context.config.rank}"
        with dynamo.strict_compiler(caches), dynamo.watching_graphs(lambda _: None, lambda g, _: executed.append(g)):
            plain = function_of(trial.samples[0])
            function = torch.compile(plain, backend=options.backend or "", dynamic=options.is_dynamic, fullgraph=True)
            outcome = self._stage("compiled", trial, function)
        if outcome.kind == "pass" and not all(self.gather(len(executed) >= len(trial.samples))):
            return Outcome("unsupported", "compiled", message="no graph was executed")
        return outcome

    def _stage(self, stage: Stage, trial: Trial, function: Function) -> Outcome:
        self.stage = stage
        if self.context.config.rank == 0:
            self.context.send(Entered(stage))
        self.context.limit_time(self.options.timeout)
        suffixes = ("", " at the second size")
        try:
            passes = [self._call(trial, s, function, words) for s, words in zip(trial.samples, suffixes, strict=False)]
        except _Ended as ended:
            return ended.outcome
        unjudged = tuple(dict.fromkeys(what for each in passes for what in each.unjudged))
        return Outcome("pass", stage, unjudged=unjudged, ran_backward=any(each.ran_backward for each in passes))

    def _call(self, trial: Trial, sample: Sample, function: Function, suffix: str) -> Outcome:
        """Anything but a pass ends the trial."""
        expected = expected_of(sample, self.context.device)
        if expected is None:
            raise _Ended(Outcome("unsupported", message="the plain operator refuses this sample"))
        inputs, outputs = self.inputs(trial, sample), dict[Key, Any]()

        def forward() -> Mapping[Key, Any]:
            outputs.update(
                {key: distributed.reduce_masked_partial(v) for key, v in outputs_of(function(*inputs)).items()}
            )
            changed = {Key(TensorKind.BUFFER, tensor_name(number)): tensor for number, tensor in enumerate(inputs)}
            return outputs | {key: tensor for key, tensor in changed.items() if key in expected.forward}

        def backward() -> Mapping[Key, Any]:
            shard_gradients(outputs.values(), trial.gradient_dim)
            return gradients_of([distributed.full_tensor(v) for v in loss_terms(outputs, expected.not_in_loss)], inputs)

        open_keys = set(expected.random) if sample.has_defined_values else {*expected.forward, *expected.backward}
        unjudged = ["values that are random or undefined"] if open_keys else []
        has_ties = self._part(f"forward{suffix}", forward, sample, lambda each: each.forward, open_keys)
        ran_backward = bool(expected.backward)
        try:
            if expected.backward:
                has_ties |= self._part(f"backward{suffix}", backward, sample, lambda each: each.backward, open_keys)
        except _Ended as ended:
            if ended.outcome.kind != "unsupported" or ended.outcome.parted:
                raise
            ran_backward = False
            unjudged.append(_NO_BACKWARD)
        if has_ties:
            unjudged.append("values that hang on a tie")
        return Outcome("pass", self.stage, unjudged=tuple(unjudged), ran_backward=ran_backward)

    def _part(
        self,
        where: str,
        compute: Callable[[], Mapping[Key, Any]],
        sample: Sample,
        part: Callable[[Expected], Values],
        open_keys: set[Key],
    ) -> bool:
        """Compute and judge. True if only a measure of the noise made it pass."""

        def reference(nudge: int) -> Values:
            expected = expected_of(sample, self.context.device, nudge)
            return part(expected) if expected else {}

        working, shards = reference(0), list[Shard]()

        def first_look() -> list[ShardStats]:
            shards.extend(shard for key, value in compute().items() for shard in _shards(key, value, working.get(key)))
            return _shares(shards, working, working, open_keys)

        if not self._findings(where, first_look):
            return False
        nudged = {
            key: _farthest(value, [reference(n).get(key, value) for n in (1, -1)]) for key, value in working.items()
        }
        tied = {key for key, value in working.items() if _is_tied(value, nudged[key])}
        findings = self._findings(where, lambda: _shares(shards, working, nudged, open_keys | tied))
        if findings:
            ranks = tuple(sorted({rank for finding in findings for rank in finding.ranks}))
            outcome = Outcome("mismatch", self.stage, where, ranks=ranks, findings=tuple(findings))
            raise _Ended(replace(outcome, random_outputs=_random_outputs(expected_of(sample, self.context.device))))
        return True

    def _findings(self, where: str, shares: Callable[[], list[ShardStats]]) -> list[Finding]:
        error, own = None, []
        try:
            own = shares()
        except Exception as raised:
            error = self._outcome_of(raised, where)
            self.context.send(Raised(error))
            # Whether torch declines on all ranks or on some decides the verdict, so that must not hang on their speed.
            if error.is_fault:
                self.context.limit_time(self.patience * (10 if self.stage == "compiled" else 1))
        lost_device = error is not None and Device(self.context.device).is_lost()
        collectives = distributed.collectives_issued(self.mesh)
        reports: list[_Report] = self.gather(_Report(error, own, collectives, lost_device))
        if error:
            self.context.limit_time(self.options.timeout)
        if errors := {rank: report.error for rank, report in enumerate(reports) if report.error}:
            is_fatal = len(errors) < len(reports) or any(report.lost_device for report in reports)
            parted = is_fatal or any(report.collectives != reports[0].collectives for report in reports)
            first = next(iter(errors.values()))
            raise _Ended(replace(first, kind="error" if is_fatal else first.kind, ranks=tuple(errors), parted=parted))
        return findings_in(compare([report.shares for report in reports], None, least_size=LEAST_SIZE, all_shared=True))

    def _outcome_of(self, error: Exception, where: str) -> Outcome:
        text, detail = describe_error(error), "".join(traceback.format_exception(error, limit=-6))
        kind: Any = "unsupported" if is_declined(error) else "error"
        return Outcome(kind, self.stage, where, text[:2000], detail[-6000:], (self.context.config.rank,))

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.context.config.world_size
        dist.all_gather_object(values, value, self.own_group)
        return values


def _random_outputs(expected: Expected | None) -> tuple[int, ...]:
    keys = [key for key in expected.forward if key.kind == TensorKind.OUTPUT] if expected else []
    return tuple(number for number, key in enumerate(keys) if expected and key in expected.random)


def _shards(key: Key, value: Any, like: Value) -> list[Shard]:
    if value is None and isinstance(like, torch.Tensor) and key.kind.is_gradient and not like.any():
        value = like  # No gradient and a gradient of zeros mean the same.
    if not isinstance(value, torch.Tensor):
        return [Shard.whole(key, as_value(value))]
    if like is None and key.kind.is_gradient and not distributed.full_tensor(value).any():
        return [Shard(key, None)]
    if isinstance(like, torch.Tensor) and value.shape != like.shape:
        return [Shard(key, torch.empty(0), tuple(value.shape), (0,))]  # To gather it could crash.
    return shards_of(key, distributed.local_shard(value))


def _shares(shards: list[Shard], working: Values, nudged: Values, open_keys: set[Key]) -> list[ShardStats]:
    """Of `open_keys`, only the shapes and dtypes count."""
    blank = functools.partial(_blanked, open_keys)
    working, nudged = ({key: blank(key, value) for key, value in each.items()} for each in (working, nudged))
    baseline = Baseline(working, nudged, agrees_with=("working",))
    present = {shard.key for shard in shards}
    shards = [*shards, *(Shard(key, ABSENT) for key in working if key not in present)]
    return [baseline.stats(replace(shard, values=blank(shard.key, shard.values)), None) for shard in shards]


def _blanked(keys: set[Key], key: Key, value: Value) -> Value:
    return torch.zeros_like(value) if key in keys and isinstance(value, torch.Tensor) else value


def _farthest(value: Value, others: list[Value]) -> Value:
    if not isinstance(value, torch.Tensor):
        return value

    def distance(other: torch.Tensor) -> float:
        return float((other.to(torch.complex128) - value.to(torch.complex128)).abs().nan_to_num(0, 0).sum())

    return max(
        (o for o in others if isinstance(o, torch.Tensor) and o.shape == value.shape), key=distance, default=value
    )


def _is_tied(value: Value, nudged: Value) -> bool:
    """Whole numbers, such as indices, that a rounding error moves. For floats, the rule allows for the noise."""
    if not isinstance(value, torch.Tensor) or not isinstance(nudged, torch.Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or torch.equal(value, nudged))
