"""Hold one run against another, step by step, and find the first problem."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from rankwise.audit import rows
from rankwise.audit.alignment import aligned, own_name
from rankwise.audit.causes import Cause, say
from rankwise.audit.doubts import Doubt, doubt_about
from rankwise.audit.hints import hints_for_gradients, hints_for_rate
from rankwise.audit.locate import with_place
from rankwise.audit.pair import Pair
from rankwise.audit.results import CannotCheck, NotChecked, Passed, Problem, Result, count
from rankwise.audit.runner import Runner
from rankwise.audit.soundness import first_nonfinite_step, trained_by_other_means
from rankwise.audit.trace.spec import MIN_STEPS
from rankwise.audit.trace.trace import Trace
from rankwise.judge.compare import Comparison, findings_in
from rankwise.judge.confirm import DISAGREEMENTS_TO_CONFIRM, MAX_ROUNDS, confirm
from rankwise.judge.patterns import patterns_in
from rankwise.judge.rule import FULL, Level, Measure
from rankwise.judge.shard import Key
from rankwise.judge.tally import has_gradients, is_all_nonfinite
from rankwise.records.findings import TensorKind
from rankwise.records.patterns import CommonFactor

ByStep = dict[int, Comparison]
# Two schedules that compute one rate in different ways agree to this.
_RATE_TOLERANCE = 1e-6
# An error is far off if it is this fraction of the tensor, or this multiple of what is allowed.
_FAR_OFF_FRACTION = 0.1
_FAR_OFF_MULTIPLE = 1000


def compare_runs(
    runner: Runner, subject: Trace, reference: Trace, called: str, locates: bool = True
) -> Iterator[Result]:
    """`called` is how a sentence names the reference, such as "with compile off"."""
    is_needed = reference.spec.is_reference
    if trained_by_other_means(runner.first):
        raise CannotCheck("some parameters are trained by something that is no torch optimizer", is_needed)
    runner.keep_only(subject, reference)
    first, own = (aligned(trace, reference.spec.alignment) for trace in (runner.first, subject))
    pair = Pair(first, own, reference, called, runner.ignored.covers)
    by_step, pair = _judged(runner, pair)
    doubts = _doubts(pair, by_step)
    by_step = {step: comparison for step, comparison in by_step.items() if step not in doubts}
    # From here on, the subject's summaries are enough.
    others = {step: pair.other_modules(step) for step in pair.subject.steps if step <= reference.last_step}
    runner.keep_only(reference, *pair.noise or ())
    by_step = _confirmed(runner, subject, pair, by_step)
    runner.keep_only(reference)

    if problem := next(_problems(runner, subject, pair, by_step, others, doubts), None):
        has_place = locates and problem.cause in (Cause.GRADIENTS, Cause.LOST_GRADIENTS, Cause.BUFFERS)
        yield with_place(runner, subject, pair, problem) if has_place else problem
    elif doubt := next(
        (each for each in doubts.values() if not each.is_about_the_end or len(by_step) < MIN_STEPS), None
    ):
        yield NotChecked(doubt.reason, is_needed)
    elif not any(has_gradients(each) and not is_all_nonfinite(each, TensorKind.GRAD) for each in by_step.values()):
        yield NotChecked("no step has finite gradients in both runs", is_needed)
    elif reference.last_step < min(subject.last_step, MIN_STEPS):
        yield NotChecked(f"the run {called} ended after {count(reference.last_step, 'step')}", is_needed)
    else:
        left_out = "".join(f"; not step {step}: {doubt.reason}" for step, doubt in list(doubts.items())[:1])
        yield Passed(f"{count(len(by_step), 'step')} agree with those {called}{left_out}")


def _judged(runner: Runner, pair: Pair) -> tuple[ByStep, Pair]:
    """Each step's gradients and buffers, and the pair with its noise, if that had to be measured."""
    by_step = {step: pair.gradients_and_buffers(step) for step in _comparable_steps(runner.first, pair)}
    # What agrees to within the floor needs no measure of the noise.
    disagreeing = [step for step, comparison in by_step.items() if findings_in(comparison)]
    if not disagreeing:
        return by_step, pair
    low_precision = pair.precision is not FULL
    noise = runner.rerun(
        pair.reference, "weights nudged", measures_noise=True, low_precision=low_precision, steps=disagreeing[-1]
    )
    pair = replace(pair, noise=(pair.reference, noise))
    return by_step | {step: pair.gradients_and_buffers(step) for step in disagreeing}, pair


def _comparable_steps(first: Trace, pair: Pair) -> list[int]:
    both = (pair.subject, pair.reference)
    nonfinite = first_nonfinite_step(first)
    last = min(pair.subject.last_step, pair.reference.last_step, math.inf if nonfinite is None else nonfinite)
    # Without a call of a module before it, the first step came before the weights or the random state could be set.
    is_late = any(rank.started.is_late for trace in both for rank in trace.ranks.values())
    is_unseeded = (
        pair.is_same_command and len({trace.features.seed for trace in both}) > 1 and not rows.sees_rows(first)
    )
    steps = range(2 if is_late or is_unseeded else 1, int(last) + 1)
    return [step for step in steps if not any(trace.overflowed(step) for trace in both)]


def _doubts(pair: Pair, by_step: ByStep) -> dict[int, Doubt]:
    """Up to the first step that differs beyond doubt, since the later ones then do not matter."""
    doubts: dict[int, Doubt] = {}
    for step, comparison in by_step.items():
        if not findings_in(comparison):
            continue
        factors = [each for each in patterns_in(comparison, {}) if isinstance(each, CommonFactor)]
        is_only_scaled = any(each.count == each.total for each in factors)
        if doubt := doubt_about(pair, step, is_only_scaled):
            doubts[step] = doubt
        elif any(judgement.measure.level is Level.WRONG for judgement in comparison.values()):
            break
    return doubts


def _confirmed(runner: Runner, subject: Trace, pair: Pair, by_step: ByStep) -> ByStep:
    """With no suspect left before the first step that is wrong. One series of runs serves the suspects of all steps."""
    by_step = _with_steady_suspects_wrong(by_step)
    levels = {step: {each.measure.level for each in comparison.values()} for step, comparison in by_step.items()}
    if wrong := [step for step in by_step if Level.WRONG in levels[step]]:
        kept = {
            step: comparison for step, comparison in by_step.items() if max(levels[step], default=0) == Level.AGREES
        }
        return kept | {wrong[0]: confirm(by_step[wrong[0]], lambda _: {})}
    suspects = {
        step: {key for key, judgement in comparison.items() if not judgement.agrees}
        for step, comparison in by_step.items()
        if Level.SUSPECT in levels[step]
    }
    if not suspects:
        return by_step
    alignment = pair.reference.spec.alignment
    names = {(step, key.name) for step, keys in suspects.items() for key in keys}
    only = frozenset(names | {(step, own_name(name, alignment)) for step, name in names})

    def repeat(number: int) -> Comparison:
        changes = {"round": number, "repeat": 1, "low_precision": pair.precision is not FULL, "only": only}
        own, theirs = (
            runner.rerun(trace, f"{trace.spec.name}, confirming", steps=max(suspects), **changes)
            for trace in (subject, pair.reference)
        )
        again = replace(pair, subject=aligned(own, alignment), reference=theirs)
        steps = [step for step in suspects if not own.overflowed(step) and not theirs.overflowed(step)]
        result = _flattened({step: again.gradients_and_buffers(step, suspects[step]) for step in steps})
        runner.keep_only(*pair.noise or ())
        return result

    confirmed = confirm(_flattened({step: by_step[step] for step in suspects}), repeat)
    return by_step | {step: {key: confirmed[_at(step, key)] for key in by_step[step]} for step in suspects}


def _at(step: int, key: Key) -> Key:
    return Key(key.kind, f"{key.name} in step {step}")


def _flattened(by_step: ByStep) -> Comparison:
    return {_at(step, key): each for step, comparison in by_step.items() for key, each in comparison.items()}


def _with_steady_suspects_wrong(by_step: ByStep) -> ByStep:
    """Each step has other numbers, as a round of confirmation has. So a suspect that stays needs no further runs."""
    measures: dict[Key, list[Measure]] = {}
    for comparison in by_step.values():
        for key, judgement in comparison.items():
            if key in measures or not judgement.agrees:
                measures.setdefault(key, []).append(judgement.measure)
    steady = {key for key, own in measures.items() if _is_steady(own)}
    return {
        step: {
            key: replace(each, measure=replace(each.measure, level=Level.WRONG))
            if key in steady and not each.agrees
            else each
            for key, each in comparison.items()
        }
        for step, comparison in by_step.items()
    }


def _is_steady(measures: list[Measure]) -> bool:
    """From a tensor's measures, beginning with its first suspect one."""
    suspect = [each for each in measures if each.level > Level.AGREES]
    if len(measures) >= MAX_ROUNDS and len(suspect) * MAX_ROUNDS >= len(measures) * DISAGREEMENTS_TO_CONFIRM:
        return True
    plain = [m for m in suspect if m.factor or m.ratio > _FAR_OFF_MULTIPLE or (m.error or 1) > _FAR_OFF_FRACTION]
    return len(plain) == len(measures) >= MIN_STEPS


def _problems(
    runner: Runner, subject: Trace, pair: Pair, by_step: ByStep, others: ByStep, doubts: Mapping[int, Doubt]
) -> Iterator[Problem]:
    """In the order in which they arise. The first is the one to report, since it may cause the others."""
    # A rerun compares its updates with the first run's. If that is not the subject, another check has judged them.
    judges_updates = subject is runner.first or not pair.is_same_command
    for step in others:
        if step in doubts and not doubts[step].is_about_the_end:
            return
        if step in doubts and rows.epoch_starts(pair.subject) != rows.epoch_starts(pair.reference):
            return
        yield from _other_mode(pair, step)
        comparison = by_step.get(step, {})
        for each in (comparison, others[step]):
            runner.tally.add(each, pair.called)
        if findings_in(comparison):
            yield _wrong_tensors(pair, step, comparison)
        if findings := findings_in(others[step], pair.called):
            module = findings[0].name.partition(".")[0].strip("<>")
            yield Problem(say(Cause.OTHER_MODULE, module=module, reference=pair.called), step, findings)
        evaluation = pair.evaluation(step)
        runner.tally.add(evaluation, pair.called)
        if findings := findings_in(evaluation, pair.called):
            yield Problem(say(Cause.EVALUATION, reference=pair.called), step, findings)
        yield from _other_rate(pair, step)
        # DeepSpeed decides by itself what to skip, and the optimizers' states part there.
        judges_updates &= len({_skipped(trace, step) for trace in (pair.subject, pair.reference)}) == 1
        updates = pair.updates(step) if judges_updates else {}
        runner.tally.add(updates, pair.called)
        if findings := findings_in(updates, pair.called):
            yield Problem(say(Cause.UPDATES), step, findings, patterns=patterns_in(updates, {}))


def _skipped(trace: Trace, step: int) -> bool:
    return any(call.skipped for own in trace.at(step).values() for call in own.calls)


def _wrong_tensors(pair: Pair, step: int, comparison: Comparison) -> Problem:
    # A lost gradient changes the norm, and so under clipping scales all others.
    findings = sorted(findings_in(comparison, pair.called), key=lambda finding: finding.factor != 0)
    gradients = [finding for finding in findings if finding.kind is TensorKind.GRAD]
    what = say(Cause.GRADIENTS if gradients else Cause.BUFFERS, reference=pair.called)
    if lost := [finding.name for finding in gradients if finding.factor == 0]:
        what = say(Cause.LOST_GRADIENTS, count=count(len(lost), "parameter"), name=lost[0])
    patterns = patterns_in(comparison, {})
    return Problem(what, step, findings, patterns=patterns, hints=hints_for_gradients(pair, step, findings, patterns))


def _other_mode(pair: Pair, step: int) -> Iterator[Problem]:
    references = pair.reference.at(step)
    for rank, own in pair.subject.at(step).items():
        theirs = (references[rank] if pair.is_same_command else references[min(references)]).began
        differing = (own.began.in_eval_mode ^ theirs.in_eval_mode) & own.began.modules & theirs.modules
        if differing:
            name = min(differing)
            mode, expected = ("eval", "train") if name in own.began.in_eval_mode else ("train", "eval")
            module = f"module {name}" if name else "the model"
            what = say(Cause.MODE, module=module, mode=mode, expected=expected, reference=pair.called)
            yield Problem(what, step, ranks=[rank])


def _other_rate(pair: Pair, step: int) -> Iterator[Problem]:
    theirs = pair.reference.rates(step)
    for name, rate in pair.subject.rates(step).items():
        expected = theirs.get(name, rate)
        if not math.isclose(rate, expected, rel_tol=_RATE_TOLERANCE) and not pair.ignores(Key(TensorKind.GRAD, name)):
            yield Problem(
                say(Cause.RATE, rate=rate, expected=expected, reference=pair.called),
                step,
                findings_in(pair.updates(step), pair.called),
                hints=hints_for_rate(pair, step, name),
                # One command may take its schedule's length from the loader, and the other from the data set.
                may_be_the_cut=not any(start < step for start in rows.epoch_starts(pair.subject)),
            )
            return
