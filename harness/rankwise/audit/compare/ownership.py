"""Where ranks differ by design: tensors that are each rank's own, and groups that share their rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from rankwise.audit.causes import Lack, Obstacle
from rankwise.audit.compare.pair import shard_stats
from rankwise.audit.compare.soundness import unequal_replicas
from rankwise.audit.data import rows
from rankwise.audit.limits import AVERAGED_WITHIN, step_tolerance
from rankwise.audit.results import Inconclusive, NotApplicable, cannot_tell, lacks
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Feature, Flow
from rankwise.audit.trace.events import DataFlow, Ranks
from rankwise.audit.trace.store import RecordedShard, Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.rule import FULL, HALF
from rankwise.judge.shard import Key
from rankwise.records.findings import TensorKind


@dataclass(frozen=True)
class Divergence:
    """For each tensor whose replicas differ: the first step at which they do. Step 0 is the start."""

    weights: dict[str, int]
    gradients: dict[str, int]
    ranks: dict[str, tuple[int, ...]]
    at_start: set[str]
    # Those that are left out above, since they differ by rounding alone.
    rounded: set[str] = field(default_factory=set)


def divergence(runner: Runner, trace: Trace | None = None) -> Divergence:
    trace = trace or runner.first
    result = Divergence({}, {}, {}, set())

    def note(found: dict[Key, tuple[int, ...]], step: int) -> None:
        for key, ranks in found.items():
            is_other = key.kind is TensorKind.BUFFER or trace.is_of_other_module(key.name)
            if not is_other and not runner.ignores_parameter(key.name):
                (result.gradients if key.kind.is_gradient else result.weights).setdefault(key.name, step)
                result.ranks.setdefault(key.name, ranks)

    starts = {number: [*rank.started.weights, *rank.started.others] for number, rank in trace.ranks.items()}
    result.at_start.update(key.name for key in unequal_replicas(starts))
    # A script may still broadcast after its first forward, so only what holds at a step counts.
    stepped = trace.rates(1)
    frozen = {number: rank.others_before(1) for number, rank in trace.ranks.items()}
    note({key: ranks for key, ranks in unequal_replicas(frozen).items() if key.name not in stepped}, 0)
    for step in trace.steps:
        note(unequal_replicas({rank: [*own.gradients, *own.weights] for rank, own in trace.at(step).items()}), step)
    if result.gradients:
        result.rounded.update(_rounded(trace, result))
    for name in result.rounded:
        del result.gradients[name]
        result.weights.pop(name, None)
    return result


def _rounded(trace: Trace, found: Divergence) -> set[str]:
    """Ranks that get the same rows may each compute a gradient, and sum it in an order of their own.

    The first difference must be below the rule's floor. Then the weights drift, as far as rounding moves a step.
    """
    precision = HALF if trace.features.low_precision else FULL
    drift = step_tolerance(precision.suspect_scaling)
    first = min(found.gradients.values())

    def is_rounding(name: str) -> bool:
        holders = [trace.ranks[rank] for rank in found.ranks[name]]
        shares_rows = trace.features.tensor_groups or len(rows.distinct_batches(trace, 1)) in range(1, len(holders))
        if not shares_rows or found.weights.get(name, first) < found.gradients[name]:
            return False
        for step in range(found.gradients[name], trace.last_step + 1):
            error, size = _distance(name, (shard for rank in holders for shard in rank.at(step).gradients))
            if not error <= (precision.floor if step == first else drift) ** 2 * size:
                return False
        ends = [shard for rank in holders for shard in rank.weights_after(trace.last_step)]
        moved, _ = _distance(name, [*holders[0].started.weights, *holders[0].weights_after(trace.last_step)])
        return _distance(name, ends)[0] <= drift**2 * moved

    return set(filter(is_rounding, found.gradients))


def _distance(name: str, shards: Iterable[RecordedShard]) -> tuple[float, float]:
    """The sums of squares of the farthest replica's difference from the first, and of the first."""
    own = [shard for shard in shards if shard.key.name == name]
    firsts = Tensors(own)
    sums = [shard_stats(shard, firsts).sums for shard in own]
    errors = [math.inf if each.reason or each.nonfinite_actual else sum(each.error_squares) for each in sums]
    return max(errors, default=0.0), max((each.expected_squares for each in sums), default=0.0)


def data_flow(runner: Runner) -> DataFlow:
    """Run one more step, and follow which activations the ranks exchange."""
    disable = frozenset({Feature.COMPILE})
    trace = runner.rerun(runner.first, Flow, "following activations", steps=1, disable=disable)
    flows = [flow for rank in trace.ranks.values() for flow in rank.all(DataFlow)]
    return DataFlow(
        frozenset(name for flow in flows for name in flow.exchanged),
        frozenset(name for flow in flows for name in flow.experts),
        frozenset(group for flow in flows for group in flow.groups),
    )


def own_tensors(runner: Runner) -> frozenset[str]:
    """The plain tensors that are each rank's own, as an expert or a slice of tensor parallelism by hand is.

    An expert computes on rows that other ranks have sent. A slice starts differently on ranks that get the same rows,
    and its results are combined with theirs. Either has gradients of its own, unless it is frozen.
    """
    found = runner.once(divergence)
    candidates = {name for name in found.weights if name in found.gradients or name not in runner.first.stepped_names}
    # What differs only from a later step on cannot be by design.
    first_real_step = next((step for step in runner.first.steps if not runner.first.overflowed(step)), 1)
    if not any(found.gradients.get(name, 0) <= first_real_step for name in candidates):
        return frozenset()
    flow = runner.once(data_flow)
    # A slice's bias may start as zeros everywhere, so its module decides.
    modules = {_module(name) for name in candidates & found.at_start}
    shares_rows = bool(flow.exchanged & candidates) and any(_share_rows(runner, group) for group in flow.groups)
    slices = {name for name in flow.exchanged if shares_rows and _module(name) in modules}
    return frozenset(candidates & (flow.experts | slices))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _share_rows(runner: Runner, group: Ranks) -> bool:
    trace = runner.first if rows.sees_rows(runner.first) else runner.without(Feature.COMPILE)
    return len({rows.first_arguments(trace.ranks[rank].at(1)) for rank in group if rank in trace.ranks}) == 1


def why_rejoined(trace: Trace, found: Divergence) -> NotApplicable | Inconclusive | None:
    """If replicas part and are brought together again: whether that is local SGD, as a copy of one rank is not."""
    if trace.features.local_sgd:
        return lacks(Lack.LOCAL_SGD)
    names = [name for name in found.weights if name in found.gradients]
    for step in range(max(found.weights.values(), default=0) + 1, trace.last_step + 1) if names else ():
        heads = [
            {own.began.heads[name] for own in trace.at(step).values() if name in own.began.heads} for name in names
        ]
        if not all(heads) or any(len(each) > 1 for each in heads):
            continue
        for name, (head,) in zip(names, heads, strict=True):
            before = (each.tensor for each in trace.weights_after(step - 1) if each.key.name == name)
            own = [stored.load().flatten()[: len(head)] for stored in before if stored]
            joined, replicas = torch.tensor(head, dtype=torch.float64), torch.stack(own).double()
            if (nearest := (replicas - joined).norm(dim=1).min()) > 0:
                is_mean = (replicas.mean(0) - joined).norm() <= AVERAGED_WITHIN * nearest
                return lacks(Lack.LOCAL_SGD) if is_mean else cannot_tell(Obstacle.REJOINED, step=step)
    return None
