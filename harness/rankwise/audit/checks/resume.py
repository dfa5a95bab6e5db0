"""`resume`: weights, optimizer state, learning rates and other modules go on as if nothing had happened."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Obstacle, say
from rankwise.audit.compare.pair import by_rank, shard_stats
from rankwise.audit.compare.soundness import unequal_replicas
from rankwise.audit.data import rows
from rankwise.audit.results import Caution, Passed, Problem, Result, cannot_tell, count
from rankwise.audit.resume.resumption import Resumption, Unloadable, resumptions
from rankwise.audit.runner import Runner
from rankwise.audit.trace.events import State
from rankwise.audit.trace.store import RecordedShard, Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.rule import FULL, HALF
from rankwise.judge.shard import Key
from rankwise.records.findings import Finding, Reason, TensorKind

_CALLED = "without the resume"

Part = Callable[[State], Sequence[RecordedShard]]


def check(runner: Runner) -> Iterator[Result]:
    first = runner.first
    try:
        for resume in resumptions(runner):
            steps = resume.steps(first)
            if steps and not _draws_alike(first, resume, *steps[0]):
                yield Caution(f"the resume from {resume.file} loses the random state, so training draws other numbers")
            lost = [*_lost_state(runner, resume), *_other_scaler(resume), *_other_rate(first, resume)]
            yield from (replace(each, is_one_of_several=True) for each in lost) if lost else _other_step(first, resume)
            if own := _state_of_other_ranks(runner, resume):
                yield cannot_tell(Obstacle.STATE_OF_OTHER_RANKS, name=min(own).name)
            yield Passed(
                f"from {resume.file}: the state after step {resume.step}, and {count(len(steps), 'step')} more"
            )
    except Unloadable as failure:
        yield failure.problem
        yield failure.result


def _goes_on_alike(first: Trace, resume: Resumption, own: int, theirs: int) -> bool:
    """Whether a resumed step has the first run's rows on each rank, and its random numbers."""
    batches = list(map(rows.batch_checksums, resume.resumed.at(own).values()))
    expected = list(map(rows.batch_checksums, first.at(theirs).values()))
    return any(expected) and batches == expected and _draws_alike(first, resume, own, theirs)


def _draws_alike(first: Trace, resume: Resumption, own: int, theirs: int) -> bool:
    def masks(trace: Trace, step: int) -> list[object]:
        return [[each.random_state for each in own.training_forwards] for own in trace.at(step).values()]

    if len(first.ranks) != len(resume.resumed.ranks):
        return True  # Other ranks draw other numbers anyway.
    # A resumed run may draw more before its first step, as it sets up.
    has_all_draws = first.joined(theirs).activity.drawn <= resume.resumed.joined(own).activity.drawn
    return has_all_draws and masks(resume.resumed, own) == masks(first, theirs)


def _lost_state(runner: Runner, resume: Resumption) -> Iterator[Problem]:
    first = runner.first
    step = resume.step + 1
    # Under local SGD, and for a buffer or a moving average, one rank's version is saved for all.
    all_ranks = not first.features.local_sgd

    if findings := _changed(runner, resume, lambda state: state.weights, all_ranks, set()):
        yield Problem(say(Cause.RESUME_WEIGHTS, file=resume.file), step, findings)

    elsewhere = _state_of_other_ranks(runner, resume)
    if findings := _changed(runner, resume, lambda state: state.optimizer, all_ranks, elsewhere):
        # The step count is the least telling.
        finding = min(findings, key=lambda each: each.name.startswith("step of "))
        cause = Cause.RESUME_STATE_ZERO if finding.reason in (Reason.ABSENT, Reason.ALL_ZERO) else Cause.RESUME_STATE
        yield Problem(say(cause, state=finding.name.partition(" of ")[0], file=resume.file), step, findings)

    # The next forward has already changed such buffers, by its own rows.
    changing = {shard.key for own in first.at(step).values() for shard in own.began.others}
    buffers = {key for key in changing if key.kind is TensorKind.BUFFER and not first.is_of_other_module(key.name)}
    unsteady = set() if _goes_on_alike(first, resume, 1, step) else buffers
    if findings := _changed(runner, resume, lambda state: state.others, False, unsteady):
        yield Problem(say(Cause.RESUME_MODULE, name=findings[0].name, file=resume.file), step, findings)


def _changed(runner: Runner, resume: Resumption, part: Part, all_ranks: bool, left_out: set[Key]) -> list[Finding]:
    """The tensors in one part of the state that the resume has changed or lost."""

    def is_judged(shard: RecordedShard) -> bool:
        return shard.key not in left_out and not runner.ignored.covers(shard.key)

    def shards(trace: Trace) -> dict[int, list[RecordedShard]]:
        states = {number: part(rank.last(State) or State()) for number, rank in trace.ranks.items()}
        return {number: list(filter(is_judged, own)) for number, own in states.items()}

    before, actual = shards(resume.stopped), shards(resume.resumed)
    expected = Tensors(shard for own in before.values() for shard in own)
    if not all_ranks:
        actual = {0: list(Tensors(shard for own in actual.values() for shard in own))}
    stats = {}
    for rank, own in actual.items():
        # Of replicas the first counts, so a rank gets back what it had itself.
        its_own = Tensors([*(before[rank] if len(before) == len(actual) else ()), *expected])
        stats[rank] = [shard_stats(shard, its_own) for shard in own if shard.key in expected]
    needed = [key for key in expected.shards if not runner.first.is_of_other_module(key.name)]
    comparison = compare(by_rank(stats), None, needed, all_shared=True)
    runner.tally.add(comparison, _CALLED)
    return findings_in(comparison, _CALLED)


def _state_of_other_ranks(runner: Runner, resume: Resumption) -> set[Key]:
    """The optimizer state that each rank held for itself, if the resumed run has another number of them."""
    if len(resume.stopped.ranks) == len(resume.resumed.ranks):
        return set()
    states = {number: (rank.last(State) or State()).optimizer for number, rank in resume.stopped.ranks.items()}
    shapes = {(shard.key, shard.shape) for own in states.values() for shard in own}
    keys = Counter(key for key, _ in shapes)
    own = {*unequal_replicas(states), *(key for key, number in keys.items() if number > 1)}
    return {key for key in own if not runner.ignored.covers(key)}


def _other_scaler(resume: Resumption) -> Iterator[Problem]:
    first_ranks = (trace.ranks[min(trace.ranks)] for trace in (resume.stopped, resume.resumed))
    before, after = ((rank.last(State) or State()).scaler for rank in first_ranks)
    for name, expected in before.items():
        if after.get(name, expected) != expected:
            what = say(Cause.RESUME_SCALER, file=resume.file, state=name, value=after[name], expected=expected)
            yield Problem(what, resume.step + 1)


def _other_rate(first: Trace, resume: Resumption) -> Iterator[Problem]:
    indices = rows.index_set(resume.resumed.joined(1).training_forwards)
    expected_indices = rows.index_set(first.joined(resume.step + 1).training_forwards)
    is_elsewhere = indices != expected_indices and not rows.order_is_random(first)
    for own, theirs in resume.steps(first):
        expected = first.rates(theirs)
        for name, rate in resume.resumed.rates(own).items():
            if not math.isclose(rate, expected.get(name, rate), rel_tol=limits.RATE_TOLERANCE):
                what = say(Cause.RESUME_RATE, file=resume.file, rate=rate, expected=expected[name])
                yield Problem(what, theirs, may_be_the_cut=is_elsewhere and resume.follows_a_cut_epoch(first))
                return


def _other_step(first: Trace, resume: Resumption) -> Iterator[Problem]:
    """While the rows and the random numbers agree, so must the weights."""
    limit = limits.step_tolerance((HALF if first.features.low_precision else FULL).suspect_scaling)

    def squared_distance(shards: Sequence[RecordedShard], step: int) -> float:
        weights = Tensors(first.weights_after(step))
        return sum(sum(shard_stats(shard, weights).sums.error_squares) for shard in shards)

    for own, theirs in resume.steps(first):
        shards = list(Tensors(each for each in resume.resumed.joined(own).weights if each.is_kept))
        is_random = bool(first.joined(theirs).activity.other_draws)
        if not shards or is_random or not _goes_on_alike(first, resume, own, theirs):
            return
        if squared_distance(shards, theirs) > limit**2 * squared_distance(shards, theirs - 1):
            yield Problem(say(Cause.RESUME_STEP, file=resume.file), theirs)
            return
