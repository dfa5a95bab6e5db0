"""Hold one run against another, step by step, and find the first problem."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Obstacle, Statement, say
from rankwise.audit.compare.doubts import ABOUT_THE_END, doubt_about
from rankwise.audit.compare.hints import common_factor, hints_for_gradients, hints_for_rate
from rankwise.audit.compare.locate import with_place
from rankwise.audit.compare.pair import IN_EVALUATION, Pair
from rankwise.audit.compare.soundness import first_nonfinite_step, trained_by_other_means
from rankwise.audit.data import rows
from rankwise.audit.results import CannotCheck, Inconclusive, Passed, Problem, Result, cannot_tell, count
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Confirm, Noise
from rankwise.audit.trace.aligned import aligned, own_name
from rankwise.audit.trace.trace import Trace
from rankwise.judge.compare import Comparison, Judgement, findings_in
from rankwise.judge.confirm import DISAGREEMENTS_TO_CONFIRM, MAX_ROUNDS, confirm
from rankwise.judge.patterns import patterns_in
from rankwise.judge.rule import FULL, NOISE_MULTIPLE, Level, Measure
from rankwise.judge.shard import Key
from rankwise.judge.tally import has_gradients, is_all_nonfinite
from rankwise.records.findings import Finding, Reason, TensorKind

ByStep = dict[int, Comparison]
_AGREEING = Judgement(Measure(Level.AGREES), ())


def compare_runs(
    runner: Runner, subject: Trace, reference: Trace, called: str, locates: bool = True
) -> Iterator[Result]:
    """`called` is how a sentence names the reference, such as "with compile off"."""
    if names := [name for name in trained_by_other_means(runner.first) if not runner.ignores_parameter(name)]:
        raise CannotCheck(cannot_tell(Obstacle.OTHER_MEANS, count=count(len(names), "parameter"), name=min(names)))
    runner.keep_only(subject, reference)
    first, own = (aligned(trace, reference.spec.alignment) for trace in (runner.first, subject))
    pair = Pair(first, own, reference, called, runner.ignored.covers)
    by_step, pair = _judged(runner, pair)
    # What the user accepts needs no confirmation, and must not cut short that of the rest.
    accept = runner.options.accept
    accepted = {
        step: {key: each for key, each in own.items() if not each.agrees and _cause(each.finding(key)) in accept}
        for step, own in by_step.items()
    }
    by_step = {step: {key: own[key] for key in own if key not in accepted[step]} for step, own in by_step.items()}
    doubts = _doubts(pair, by_step)
    # After a doubt the rows are out of step, unless it is about a last batch and the next epochs begin together.
    goes_on = rows.epoch_starts(own) == rows.epoch_starts(reference) and not reference.spec.alignment.unreduced
    ends = [step - 1 for step, doubt in doubts.items() if not (goes_on and doubt.cause in ABOUT_THE_END)]
    steps = range(1, min([own.last_step, reference.last_step, *ends]) + 1)
    by_step = {step: each for step, each in by_step.items() if step in steps and step not in doubts}
    # From here on, the subject's summaries are enough.
    others = {step: pair.other_modules(step) for step in steps}
    runner.keep_only(reference, *pair.noise or ())
    by_step = {step: accepted[step] | own for step, own in _confirmed(runner, subject, pair, by_step).items()}
    runner.keep_only(reference)

    for problem in _problems(runner, subject, pair, by_step, others):
        has_place = locates and problem.cause in (Cause.GRADIENTS, Cause.LOST_GRADIENTS, Cause.BUFFERS)
        yield with_place(runner, subject, pair, problem) if has_place and not runner.accepts(problem) else problem
    is_enough = len(by_step) >= limits.MIN_STEPS
    has_finite = any(has_gradients(each) and not is_all_nonfinite(each, TensorKind.GRAD) for each in by_step.values())
    if doubt := next((each for each in doubts.values() if not (is_enough and each.cause in ABOUT_THE_END)), None):
        yield Inconclusive(doubt)
    elif not (has_finite or (by_step and reference.spec.alignment.unreduced)):
        yield cannot_tell(Obstacle.NO_FINITE_STEP)
    elif reference.last_step < min(subject.last_step, limits.MIN_STEPS):
        yield cannot_tell(Obstacle.ENDED_EARLY, reference=called, steps=count(reference.last_step, "step"))
    else:
        left_out = "".join(f"; not step {step}: {doubt}" for step, doubt in list(doubts.items())[:1])
        yield Passed(f"{count(len(by_step), 'step')} agree with those {called}{left_out}")


def _cause(finding: Finding) -> Cause:
    if finding.kind is not TensorKind.GRAD:
        return Cause.BUFFERS
    return Cause.LOST_GRADIENTS if finding.factor == 0 else Cause.GRADIENTS


def _judged(runner: Runner, pair: Pair) -> tuple[ByStep, Pair]:
    """Each step's gradients and buffers, and the pair with its noise, if that had to be measured."""
    by_step = {step: pair.gradients_and_buffers(step) for step in _comparable_steps(runner.first, pair)}
    # What agrees to within the floor needs no measure of the noise.
    disagreeing = [step for step, comparison in by_step.items() if findings_in(comparison)]
    if not disagreeing:
        return by_step, pair
    low_precision = pair.precision is not FULL
    noise = runner.rerun(pair.reference, Noise, "weights nudged", low_precision=low_precision, steps=disagreeing[-1])
    pair = replace(pair, noise=(pair.reference, noise))
    by_step |= {step: pair.gradients_and_buffers(step) for step in disagreeing}
    # A small tensor is a poor sample of its own noise. One that was all noise in some step is so while it stays dust.
    noisy = {key for step in disagreeing for key, each in by_step[step].items() if each.measure.is_all_noise}
    for step in disagreeing:
        for key in pair.dust(step) & replace(pair, reference=pair.subject).dust(step) & by_step[step].keys():
            if not (each := by_step[step][key]).agrees and each.measure.error is not None:
                excused = replace(each.measure, level=Level.AGREES, error=None, noisy=True)
                measure = excused if key in noisy else replace(each.measure, level=Level.SUSPECT)
                by_step[step][key] = replace(each, measure=measure)
    return by_step, pair


def _comparable_steps(first: Trace, pair: Pair) -> list[int]:
    both = (pair.subject, pair.reference)
    nonfinite = first_nonfinite_step(first)
    last = min(pair.subject.last_step, pair.reference.last_step, math.inf if nonfinite is None else nonfinite)
    # Without a call of a module before it, the first step came before the weights or the random state could be set.
    is_late = any(rank.started.is_late for trace in both for rank in trace.ranks.values())
    has_other_seed = pair.subject.features.seed != pair.reference.features.seed
    is_unseeded = pair.is_same_command and has_other_seed and not rows.sees_rows(first)
    steps = range(2 if is_late or is_unseeded else 1, int(last) + 1)
    return [step for step in steps if not any(trace.overflowed(step) for trace in both)]


def _doubts(pair: Pair, by_step: ByStep) -> dict[int, Statement]:
    """Each step's doubt about its data, up to the first step that differs beyond doubt."""
    doubts: dict[int, Statement] = {}
    for step, tensors in by_step.items():
        comparison = tensors | pair.updates(step) if pair.reference.spec.alignment.unreduced else tensors
        if not findings_in(comparison):
            continue
        common = common_factor(patterns_in(comparison, {}))
        is_only_scaled = common is not None and common.count == common.total
        if doubt := doubt_about(pair, step, is_only_scaled):
            doubts[step] = doubt
        elif any(judgement.measure.level is Level.WRONG for judgement in comparison.values()):
            break
    return doubts


def _confirmed(runner: Runner, subject: Trace, pair: Pair, by_step: ByStep) -> ByStep:
    """Decide each suspect before the first step that is wrong. One series of runs serves those of all steps."""
    by_step = _with_steady_suspects_wrong(by_step, pair)
    levels = {step: {each.measure.level for each in comparison.values()} for step, comparison in by_step.items()}
    if any(Level.WRONG in each for each in levels.values()):
        decided = (step for step in by_step if max(levels[step], default=0) != Level.SUSPECT)
        return {step: confirm(by_step[step], lambda _: {}) for step in decided}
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
    runner.tell(f"tensors differ {pair.called}; up to {2 * MAX_ROUNDS + 2} runs will tell whether rounding explains it")
    # A scaler may skip a step on nudged weights. That step is then not compared.
    skipped: set[int] = set()

    def repeat(number: int) -> Comparison:
        changes = {"round": number, "low_precision": pair.precision is not FULL, "only": only}
        own, theirs = (
            runner.rerun(trace, Confirm, f"{trace.spec.name}, confirming", steps=max(suspects), **changes)
            for trace in (subject, pair.reference)
        )
        again = replace(pair, subject=aligned(own, alignment), reference=theirs)
        skipped.update(step for step in suspects if own.overflowed(step) or theirs.overflowed(step))
        steps = suspects.keys() - skipped
        judged = {step: again.gradients_and_buffers(step, suspects[step]) for step in steps}
        result = _flattened({step: _by_usual_noise(own, by_step) if number else own for step, own in judged.items()})
        runner.keep_only(*pair.noise or ())
        return result | {_at(step, key): _AGREEING for step in skipped for key in suspects[step] if number}

    confirmed = confirm(_flattened({step: by_step[step] for step in suspects}), repeat)
    by_step = by_step | {step: {key: confirmed[_at(step, key)] for key in by_step[step]} for step in suspects}
    return {step: comparison for step, comparison in by_step.items() if step not in skipped}


def _by_usual_noise(comparison: Comparison, by_step: ByStep) -> Comparison:
    """Judge a round on nudged weights. Its step's own noise came from other numbers, and may be low by chance."""

    def is_usual(key: Key, measure: Measure) -> bool:
        noises = [noise for own in by_step.values() if key in own and (noise := own[key].measure.noise)]
        allowed = NOISE_MULTIPLE * statistics.median(noises or [0])
        return measure.reason is Reason.VALUES and (measure.error or math.inf) <= allowed

    return {key: _AGREEING if is_usual(key, each.measure) else each for key, each in comparison.items()}


def _at(step: int, key: Key) -> Key:
    return Key(key.kind, f"{key.name} in step {step}")


def _flattened(by_step: ByStep) -> Comparison:
    return {_at(step, key): each for step, comparison in by_step.items() for key, each in comparison.items()}


def _with_steady_suspects_wrong(by_step: ByStep, pair: Pair) -> ByStep:
    """Each step has other numbers, as a round of confirmation has. So a suspect that stays needs no further runs."""
    measures: dict[Key, list[Measure]] = {}
    for comparison in by_step.values():
        for key, judgement in comparison.items():
            if key in measures or not judgement.agrees:
                measures.setdefault(key, []).append(judgement.measure)
    dust = set.intersection(*map(pair.dust, by_step)) if measures else set()
    steady = {key for key, own in measures.items() if _is_steady(own) and key not in dust}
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
    """Whether a tensor stays suspect. `measures` begins with its first suspect one."""
    suspect = [each for each in measures if each.level > Level.AGREES]
    if len(measures) >= MAX_ROUNDS and len(suspect) * MAX_ROUNDS >= len(measures) * DISAGREEMENTS_TO_CONFIRM:
        return True
    plain = [
        m for m in suspect if m.factor or m.ratio > limits.FAR_OFF_MULTIPLE or (m.error or 1) > limits.FAR_OFF_FRACTION
    ]
    return len(plain) == len(measures) >= limits.MIN_STEPS


def _problems(runner: Runner, subject: Trace, pair: Pair, by_step: ByStep, others: ByStep) -> Iterator[Problem]:
    """The pair's problems in the order in which they arise, since an earlier one may cause the others."""
    # A rerun compares its updates with the first run's. If that is not the subject, another check has judged them.
    judges_updates = subject is runner.first or not pair.is_same_command
    for step in others:
        yield from _other_mode(pair, step)
        comparison = by_step.get(step, {})
        evaluation = pair.evaluation(step)
        for each in (comparison, others[step], evaluation):
            runner.tally.add(each, pair.called)
        if findings := findings_in(others[step], pair.called):
            module = findings[0].name.partition(".")[0].strip("<>")
            yield Problem(say(Cause.OTHER_MODULE, module=module, reference=pair.called), step, findings)
        # A teacher's wrong output makes the gradients wrong.
        for finding in findings_in(evaluation, pair.called):
            cause = Cause.EVALUATION if finding.name == IN_EVALUATION else Cause.OTHER_OUTPUTS
            yield Problem(say(cause, module=finding.name, reference=pair.called), step, [finding])
        yield from _wrong_tensors(pair, step, comparison)
        yield from _other_rate(pair, step)
        # DeepSpeed decides by itself what to skip, and the optimizers' states part there.
        judges_updates &= len({_skipped(trace, step) for trace in (pair.subject, pair.reference)}) == 1
        updates = pair.updates(step) if judges_updates else {}
        runner.tally.add(updates, pair.called)
        findings = findings_in(updates, pair.called)
        unreduced = pair.reference.spec.alignment.unreduced
        if unreduced and findings and pair.precision is not FULL:
            # In half precision one element of a small tensor may change its sign, but not in two steps in a row.
            lasting = {each.name for each in findings_in(pair.updates(step - 1))}
            findings = [each for each in findings if each.name in lasting or each.name not in unreduced]
        if findings:
            cause = Cause.UPDATES_AFTER_REDUCING if findings[0].name in unreduced else Cause.UPDATES
            yield Problem(say(cause), step, findings, patterns=patterns_in(updates, {}))


def _skipped(trace: Trace, step: int) -> bool:
    return any(call.skipped for call in trace.joined(step).calls)


def _wrong_tensors(pair: Pair, step: int, comparison: Comparison) -> Iterator[Problem]:
    """Each problem also lists the tensors of the later ones."""
    # A lost gradient changes the norm, and so under clipping scales all others.
    findings = sorted(findings_in(comparison, pair.called), key=lambda finding: finding.factor != 0)
    patterns = patterns_in(comparison, {})
    for cause in (Cause.LOST_GRADIENTS, Cause.GRADIENTS, Cause.BUFFERS):
        if names := [each.name for each in findings if _cause(each) is cause]:
            what = say(cause, count=count(len(names), "parameter"), name=names[0], reference=pair.called)
            hints = hints_for_gradients(pair, step, findings, patterns)
            yield Problem(what, step, findings, patterns=patterns, hints=hints)
            findings = [each for each in findings if _cause(each) is not cause]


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
        differs = not math.isclose(rate, expected, rel_tol=limits.RATE_TOLERANCE)
        if differs and not pair.ignores(Key(TensorKind.GRAD, name)):
            yield Problem(
                say(Cause.RATE, rate=rate, expected=expected, reference=pair.called),
                step,
                findings_in(pair.updates(step), pair.called),
                hints=hints_for_rate(pair, step, name),
                # One command may take its schedule's length from the loader, and the other from the data set.
                may_be_the_cut=not any(start < step for start in rows.epoch_starts(pair.subject)),
            )
            return
