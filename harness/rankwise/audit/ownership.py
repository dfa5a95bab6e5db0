"""Where ranks differ by design: tensors that are each rank's own, and groups that share their rows."""

from dataclasses import dataclass

from rankwise.audit import rows
from rankwise.audit.runner import Runner
from rankwise.audit.soundness import unequal_replicas
from rankwise.audit.trace.events import DataFlow, Ranks
from rankwise.audit.trace.spec import Feature, Focus
from rankwise.audit.trace.trace import Trace
from rankwise.judge.shard import Key
from rankwise.records.findings import TensorKind


@dataclass(frozen=True)
class Divergence:
    """For each tensor whose replicas differ: the first step at which they do. Step 0 is the start."""

    weights: dict[str, int]
    gradients: dict[str, int]
    ranks: dict[str, tuple[int, ...]]
    at_start: set[str]


def divergence(runner: Runner) -> Divergence:
    return divergence_of(runner.first, runner)


def divergence_of(trace: Trace, runner: Runner) -> Divergence:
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
    return result


def data_flow(runner: Runner) -> DataFlow:
    """From one more run of one step, which follows the activations."""
    disable = frozenset({Feature.COMPILE})
    trace = runner.rerun(runner.first, "following activations", focus=Focus.DATA_FLOW, steps=1, disable=disable)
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
    if not any(found.gradients.get(name, 0) <= _first_real_step(runner.first) for name in candidates):
        return frozenset()
    flow = runner.once(data_flow)
    # A slice's bias may start as zeros everywhere, so its module decides.
    modules = {_module(name) for name in candidates & found.at_start}
    shares_rows = bool(flow.exchanged & candidates) and any(_share_rows(runner, group) for group in flow.groups)
    slices = {name for name in flow.exchanged if shares_rows and _module(name) in modules}
    return frozenset(candidates & (flow.experts | slices))


def _first_real_step(trace: Trace) -> int:
    return next((step for step in trace.steps if not trace.overflowed(step)), 1)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _share_rows(runner: Runner, group: Ranks) -> bool:
    trace = runner.first if rows.sees_rows(runner.first) else runner.without(Feature.COMPILE)
    return len({rows.first_arguments(trace.ranks[rank].at(1)) for rank in group if rank in trace.ranks}) == 1


def averages_weights(trace: Trace, found: Divergence) -> bool:
    """Whether replicas part and are brought together again, as in local SGD."""
    if trace.features.local_sgd:
        return True
    if not found.weights:
        return False
    for step in range(max(found.weights.values()) + 1, trace.last_step + 1):
        checksums = [own.began.small_weights for own in trace.at(step).values()]
        known = [{own[name] for own in checksums if name in own} for name in found.weights if name in found.gradients]
        if any(known) and all(len(each) <= 1 for each in known):
            return True
    return False
