"""Run one trial on DTensors, and compare it with the plain operator. This runs in the ranks."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rankwise.internals import distributed, dynamo
from rankwise.internals.declines import declining_plain_operands, is_declined
from rankwise.judge.baseline import ShardStats
from rankwise.judge.shard import Key, Shard
from rankwise.operators.comparing import depends_on_a_tie, farthest, findings_of, local_shards, stats_of
from rankwise.operators.messages import PeersAnswered, RankRaised, StageStarted
from rankwise.operators.options import Options
from rankwise.operators.outcome import Kind, Outcome
from rankwise.operators.placing import place, placements_of, shard_gradients
from rankwise.operators.plain import (
    Function,
    PlainResult,
    Values,
    function_of,
    gradients_of,
    loss_terms,
    outputs_of,
    plain_result,
)
from rankwise.operators.sample import Sample, tensor_name
from rankwise.operators.trials import Trial
from rankwise.parity.errors import describe_error
from rankwise.parity.runs.devices import Device
from rankwise.ranks.rank_context import RankContext
from rankwise.records.findings import Finding, TensorKind, ranks_in
from rankwise.records.verdict import Stage

T = TypeVar("T")
_NO_BACKWARD = "gradients, for torch declines the backward"
# A rank that has raised waits this many times longer for peers that may still be compiling.
_GRACE_FACTOR_FOR_COMPILING = 10


@dataclass(frozen=True)
class _Pass:
    """The forward or the backward pass of one sample."""

    sample: Sample
    is_backward: bool
    is_second_size: bool
    # The results whose values are random or undefined.
    shape_only: frozenset[Key]

    def outcome(self, kind: Kind, stage: Stage, **details: Any) -> Outcome:
        direction = "backward" if self.is_backward else "forward"
        where = f"{direction} at the second size" if self.is_second_size else direction
        return Outcome(kind, stage, where, in_backward=self.is_backward, **details)


@dataclass(frozen=True)
class _RankReport:
    """What each rank tells the others after a pass."""

    error: Outcome | None
    stats: list[ShardStats]
    collectives: list[int]
    # Whether a kernel has ended this rank's CUDA context.
    lost_device: bool


class _TrialEnded(Exception):
    """The trial ends with something other than a pass."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class TrialRunner:
    """Runs trials in eager, and then compiled. Its methods are collectives, and all ranks get the same outcome."""

    def __init__(self, context: RankContext, options: Options, grace_seconds: float) -> None:
        """A rank that has an error waits `grace_seconds` for the others."""
        self.context = context
        self.options = options
        self.grace_seconds = grace_seconds
        names, sizes = zip(*options.mesh.axes, strict=True)
        self.mesh = dist.init_device_mesh(context.device.type, sizes, mesh_dim_names=names)
        self._own_group = dist.new_group(backend="gloo")
        self._stage: Stage = "parallel"

    def run(self, trial: Trial) -> Outcome:
        eager = self._eager(trial)
        if eager.kind != "pass" or not self.options.backend:
            return eager
        compiled = self._compiled(trial)
        if compiled.kind == "error" and not compiled.needs_new_ranks and _NO_BACKWARD in eager.unjudged:
            # The compiler traces the backward along with the forward. Only an error that goes with it is excused.
            with torch.no_grad():
                forward_alone = self._compiled(trial)
            return forward_alone if forward_alone.is_fault else replace(compiled, kind="unsupported")
        return replace(compiled, ran_backward=compiled.ran_backward or eager.ran_backward)

    def inputs(self, trial: Trial, sample: Sample) -> list[DTensor]:
        pairs = zip(sample.tensors, trial.placements, strict=True)
        return [place(tensor, self.mesh, placements_of(placed)) for tensor, placed in pairs]

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.context.config.world_size
        dist.all_gather_object(values, value, self._own_group)
        return values

    def _eager(self, trial: Trial) -> Outcome:
        outcome = self._run_stage("parallel", trial, function_of(trial.samples[0]))
        if outcome.kind != "error" or outcome.needs_new_ranks:
            return outcome
        # An operator that mixes plain tensors with DTensors is unsupported, whatever error comes of that.
        trial = trial.with_randomness()  # The mode that switches randomness off would hide the operators.
        with declining_plain_operands() as declined:
            again = self._run_stage("parallel", trial, function_of(trial.samples[0]))
        if all(self.all_gather(bool(declined))):
            return again
        return replace(outcome, needs_new_ranks=again.needs_new_ranks)

    def _compiled(self, trial: Trial) -> Outcome:
        options, config = self.options, self.context.config
        trial = trial.with_randomness()  # The compiler does not run under the mode that switches randomness off.
        distributed.clear_sharding_cache()
        executed: list[dynamo.Graph] = []
        with (
            dynamo.strict_compiler(config.scratch / f"graphs-{config.rank}"),
            dynamo.watching_graphs(lambda _: None, lambda graph, _: executed.append(graph)),
        ):
            plain = function_of(trial.samples[0])
            function = torch.compile(plain, backend=options.backend or "", dynamic=options.is_dynamic, fullgraph=True)
            outcome = self._run_stage("compiled", trial, function)
        if outcome.kind == "pass" and not all(self.all_gather(len(executed) >= len(trial.samples))):
            return Outcome("unsupported", "compiled", message="no graph was executed")
        return outcome

    def _run_stage(self, stage: Stage, trial: Trial, function: Function) -> Outcome:
        self._stage = stage
        if self.context.config.rank == 0:
            self.context.send(StageStarted(stage))
        self.context.limit_time(self.options.timeout)
        try:
            calls = [self._call(trial, function, number) for number in range(len(trial.samples))]
        except _TrialEnded as ended:
            return ended.outcome
        unjudged = tuple(dict.fromkeys(what for call in calls for what in call.unjudged))
        return Outcome("pass", stage, unjudged=unjudged, ran_backward=any(call.ran_backward for call in calls))

    def _call(self, trial: Trial, function: Function, number: int) -> Outcome:
        """Run one of the trial's samples, forward and backward."""
        sample = trial.samples[number]
        with torch.enable_grad():
            expected = plain_result(sample, self.context.device)
        if expected is None:
            raise _TrialEnded(Outcome("unsupported", message="the plain operator refuses this sample"))
        inputs = self.inputs(trial, sample)
        outputs: dict[Key, Any] = {}

        def forward() -> Mapping[Key, Any]:
            for key, value in outputs_of(function(*inputs)).items():
                outputs[key] = distributed.reduce_masked_partial(value)
            given = {Key(TensorKind.BUFFER, tensor_name(index)): tensor for index, tensor in enumerate(inputs)}
            changed_in_place = {key: tensor for key, tensor in given.items() if key in expected.forward}
            return outputs | changed_in_place

        def backward() -> Mapping[Key, Any]:
            shard_gradients(outputs.values(), trial.gradient_dim)
            terms = [distributed.full_tensor(term) for term in loss_terms(outputs, expected.not_in_loss)]
            return gradients_of(terms, inputs)

        shape_only = expected.random if sample.has_defined_values else frozenset(expected.forward | expected.backward)
        unjudged = ["values that are random or undefined"] if shape_only else []
        forward_pass = _Pass(sample, is_backward=False, is_second_size=number > 0, shape_only=shape_only)
        has_ties = self._judge(forward_pass, forward)
        ran_backward = False
        if (
            expected.backward_error
        ):  # The sample is wrong, or the operator is: nothing shows that the gradients are right.
            raise _TrialEnded(Outcome("unsupported", message=f"the plain backward raises {expected.backward_error}"))
        if expected.backward and torch.is_grad_enabled():
            try:
                has_ties |= self._judge(replace(forward_pass, is_backward=True), backward)
                ran_backward = True
            except _TrialEnded as ended:
                if ended.outcome.kind != "unsupported" or ended.outcome.needs_new_ranks:
                    raise
                unjudged.append(_NO_BACKWARD)
        if has_ties:
            unjudged.append("values that hang on a tie")
        return Outcome("pass", self._stage, unjudged=tuple(unjudged), ran_backward=ran_backward)

    def _judge(self, part: _Pass, compute: Callable[[], Mapping[Key, Any]]) -> bool:
        """Compute a pass and judge it. It returns whether the pass agreed only once the noise was measured."""
        expected = self._plain_values(part, nudge=0)
        shards: list[Shard] = []

        def without_noise() -> list[ShardStats]:
            for key, value in compute().items():
                shards.extend(local_shards(key, value, expected.get(key)))
            return stats_of(shards, expected, expected, part.shape_only)

        if not self._findings(part, without_noise):
            return False
        both_ways = [self._plain_values(part, nudge) for nudge in (1, -1)]
        nudged = {key: farthest(value, [way.get(key, value) for way in both_ways]) for key, value in expected.items()}
        tied = {key for key, value in expected.items() if depends_on_a_tie(value, nudged[key])}
        findings = self._findings(part, lambda: stats_of(shards, expected, nudged, part.shape_only | tied))
        if not findings:
            return True
        random_outputs = _random_outputs(plain_result(part.sample, self.context.device))
        details = {"ranks": ranks_in(findings), "findings": tuple(findings), "random_outputs": random_outputs}
        raise _TrialEnded(part.outcome("mismatch", self._stage, **details))

    def _plain_values(self, part: _Pass, nudge: int) -> Values:
        with torch.enable_grad():  # The result is cached.
            result = plain_result(part.sample, self.context.device, nudge)
        if result is None:
            return {}
        return result.backward if part.is_backward else result.forward

    def _findings(self, part: _Pass, compute_stats: Callable[[], list[ShardStats]]) -> list[Finding]:
        """Exchange the ranks' stats, and judge them. An error on any rank ends the trial on all."""
        error: Outcome | None = None
        stats: list[ShardStats] = []
        try:
            stats = compute_stats()
        except Exception as raised:
            error = self._outcome_of(raised, part)
            self.context.send(RankRaised(error))
            # Whether torch declines on all ranks or on some decides the verdict, so that must not hang on their speed.
            if error.is_fault:
                factor = _GRACE_FACTOR_FOR_COMPILING if self._stage == "compiled" else 1
                self.context.limit_time(factor * self.grace_seconds)
        lost_device = error is not None and Device(self.context.device).is_lost()
        reports = self.all_gather(_RankReport(error, stats, distributed.collectives_issued(self.mesh), lost_device))
        if error:
            self.context.send(PeersAnswered())
            self.context.limit_time(self.options.timeout)
        if failure := _common_failure(reports):
            raise _TrialEnded(failure)
        return findings_of([report.stats for report in reports])

    def _outcome_of(self, error: Exception, part: _Pass) -> Outcome:
        return part.outcome(
            "unsupported" if is_declined(error) else "error",
            self._stage,
            message=describe_error(error)[:2000],
            detail="".join(traceback.format_exception(error, limit=-6))[-6000:],
            ranks=(self.context.config.rank,),
        )


def _common_failure(reports: list[_RankReport]) -> Outcome | None:
    """The outcome for all ranks, if any has raised. Only what all of them decline is unsupported."""
    errors = {rank: report.error for rank, report in enumerate(reports) if report.error}
    if not errors:
        return None
    first = replace(next(iter(errors.values())), ranks=tuple(errors))
    if len(errors) < len(reports) or any(report.lost_device for report in reports):
        return replace(first, kind="error", needs_new_ranks=True)
    return replace(first, needs_new_ranks=any(report.collectives != reports[0].collectives for report in reports))


def _random_outputs(result: PlainResult | None) -> tuple[int, ...]:
    if result is None:
        return ()
    keys = [key for key in result.forward if key.kind == TensorKind.OUTPUT]
    return tuple(number for number, key in enumerate(keys) if key in result.random)
