"""`replicas`: ranks that hold the same tensor have equal weights, gradients, learning rates and optimizer state."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from rankwise.audit.causes import Cause, Lack, Statement, say
from rankwise.audit.compare.ownership import Divergence, data_flow, divergence, own_tensors, why_rejoined
from rankwise.audit.compare.soundness import unequal_replicas
from rankwise.audit.results import Caution, Passed, Problem, Result, count, lacks
from rankwise.audit.runner import Runner
from rankwise.audit.trace.trace import Trace, grouped
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.mesh import name_ranks


def check(runner: Runner) -> Iterator[Result]:
    trace = runner.first
    if len(trace.ranks) == 1:
        yield lacks(Lack.ONE_RANK)
        return
    yield from _other_modules(trace)
    found = runner.once(divergence)
    if rejoined := why_rejoined(trace, found):
        yield rejoined
        return
    own = runner.once(own_tensors)
    apart = found.weights.keys() - own
    while problem := _problem(trace, found, apart):
        yield problem
        apart -= {finding.name for finding in problem.findings}
        # Another start does not explain other gradients, which a reduction makes equal.
        if problem.cause is Cause.OTHER_START and any(each.name in found.gradients for each in problem.findings):
            yield replace(problem, what=say(Cause.NEVER_SYNCHRONISED))
    yield from filter(None, (_among_own_tensors(runner, own), _other_rates(trace), _other_state(trace, found)))
    replicated = _replicated_names(trace) - own - found.rounded
    facts = [f"{count(len(replicated), 'tensor')} are equal" if replicated else "no tensor is replicated"]
    facts.append("the ranks have equal learning rates")
    if own:
        facts.append(f"{count(len(own), 'tensor')}, such as {min(own)}, are each rank's own")
    if found.rounded:
        facts.append(f"{count(len(found.rounded), 'tensor')}, such as {min(found.rounded)}, differ by rounding alone")
    if found.gradients.keys() - found.weights.keys():
        facts.append("gradients differ until the optimizer reduces them")
    yield Passed("; ".join(facts))


def _replicated_names(trace: Trace) -> set[str]:
    holders = Counter((shard.key.name, shard.box) for rank in trace.ranks.values() for shard in rank.started.weights)
    return {name for (name, box), number in holders.items() if number > 1 and 0 not in box.extent}


def _problem(trace: Trace, found: Divergence, names: Collection[str]) -> Problem | None:
    """The first problem among `names`. The weights decide, since an optimizer may reduce the gradients itself."""
    if not names:
        return None

    def first_step(name: str) -> int:
        started_apart = name in found.at_start and found.weights[name] <= 1
        return 0 if started_apart else min(found.weights[name], found.gradients.get(name, trace.last_step))

    step = min(map(first_step, names))
    wrong = [name for name in found.weights if name in names and first_step(name) == step]
    has_gradients = step > 0 and any(found.gradients.get(name) == step for name in wrong)
    kind = TensorKind.GRAD if has_gradients else TensorKind.WEIGHT
    findings = [Finding(kind, name, found.ranks[name], Reason.REPLICAS_DIFFER) for name in wrong]
    if not step:
        what = say(Cause.OTHER_START)
    elif has_gradients:
        what = _why_other_gradients(trace, step, wrong)
    else:
        what = _rates_at(trace, step) or _state_at(trace, step, wrong) or say(Cause.OTHER_STEPS)
    return Problem(what, max(step, 1), findings)


def _why_other_gradients(trace: Trace, step: int, names: Collection[str]) -> Statement:
    earlier = (shard for number in range(1, step) for shard in trace.joined(number).gradients)
    if any(shard.key.name in names and shard.tensor and shard.tensor.largest for shard in earlier):
        return say(Cause.NO_LONGER_SYNCHRONISED, agreed=step - 1)
    were_frozen = any(shard.key.name in names for rank in trace.ranks.values() for shard in rank.started.others)
    return say(Cause.UNFROZEN_LATER if were_frozen and step > 1 else Cause.NEVER_SYNCHRONISED)


def _rates_at(trace: Trace, step: int) -> Statement | None:
    rates = grouped(pair for own in trace.at(step).values() for pair in own.rates.items())
    unequal = next((each for each in map(set, rates.values()) if len(each) > 1), None)
    return say(Cause.OTHER_RATES, low=min(unequal), high=max(unequal)) if unequal else None


def _other_rates(trace: Trace) -> Problem | None:
    """Under FSDP no two ranks hold the same shard, so the weights do not show this."""
    for step in trace.steps:
        if what := _rates_at(trace, step):
            return Problem(what, step, ranks=list(trace.ranks))
    return None


def _unequal_state(trace: Trace, step: int) -> list[tuple[str, str]]:
    """The optimizer state that differs between ranks, as pairs of a parameter's name and a state's."""
    checksums = grouped(pair for call in trace.joined(step).calls for pair in call.state.items())
    return [key for key, each in checksums.items() if len(set(each)) > 1]


def _state_at(trace: Trace, step: int, names: Collection[str]) -> Statement | None:
    state = next((state for name, state in _unequal_state(trace, step) if name in names), None)
    return say(Cause.OTHER_STATE, state=state) if state else None


def _other_state(trace: Trace, found: Divergence) -> Problem | None:
    """A step count is the same for all shards. An optimizer may keep any other state on only one of the replicas."""
    for step in trace.steps:
        if any(state == "step" and name not in found.gradients for name, state in _unequal_state(trace, step)):
            return Problem(say(Cause.OTHER_STATE, state="step"), step, ranks=list(trace.ranks))
    return None


def _among_own_tensors(runner: Runner, own: frozenset[str]) -> Problem | None:
    """With several groups that exchange activations, the ranks at one position in each are replicas."""
    groups = sorted(runner.once(data_flow).groups) if own else []
    members = [rank for group in groups for rank in group]
    if len(groups) < 2 or len(members) != len(set(members)) or len(set(map(len, groups))) > 1:
        return None
    for ranks in zip(*groups, strict=True):
        trace = runner.first.only_ranks(ranks)
        found = divergence(runner, trace)
        if problem := _problem(trace, found, own & found.weights.keys()):
            return problem
    return None


def _other_modules(trace: Trace) -> Iterator[Caution]:
    """Warn of an untrained module that differs between ranks. Often only the rank that saves an average updates it."""
    updaters: dict[str, set[int]] = {}
    for step, rank, own in trace.every_step():
        for shard in own.began.others if step > 1 else ():
            if shard.key.kind is TensorKind.WEIGHT and trace.is_of_other_module(shard.key.name):
                updaters.setdefault(shard.key.name.partition(".")[0], set()).add(rank)
    latest = {number: rank.others_before(trace.last_step) for number, rank in trace.ranks.items()}
    unequal = [key for key in unequal_replicas(latest) if key.kind is TensorKind.WEIGHT]
    differing = {key.name.partition(".")[0] for key in unequal if trace.is_of_other_module(key.name)}
    for module in sorted(differing | updaters.keys()):
        if 0 < len(updaters.get(module, ())) < len(trace.ranks):
            yield Caution(f"only {name_ranks(sorted(updaters[module]))} updates {module}, which no optimizer holds")
        elif module in differing:
            yield Caution(f"{module}, which no optimizer holds, differs between the ranks")
