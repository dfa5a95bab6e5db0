"""After a mismatch, find the first place that differs, from one more pair of runs that tap the modules."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Hint, Statement, say
from rankwise.audit.compare.hints import common_factor, loss_ratio
from rankwise.audit.compare.pair import Pair
from rankwise.audit.compare.taps import TapComparison
from rankwise.audit.data import rows
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.recording import NoSteps
from rankwise.audit.results import CannotCheck, Problem
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Feature, Tapped
from rankwise.audit.trace.aligned import aligned, own_name
from rankwise.audit.trace.events import Port, TappedModules
from rankwise.audit.trace.trace import Trace
from rankwise.judge.rule import FULL
from rankwise.records.mesh import name_ranks
from rankwise.records.verdict import Location

# The hints whose evidence lies between backward and the step.
_AFTER_BACKWARD = (Hint.SUM_OVER_RANKS, Hint.DIVIDED_BY_RANKS, Hint.CLIPPED_PER_RANK, Hint.CLIPPED_OTHERWISE)


def with_place(runner: Runner, subject: Trace, pair: Pair, problem: Problem) -> Problem:
    """The problem with what is known of its place. If a run with taps fails, it stands as it is."""
    runner.announce(problem)
    step = problem.step or 1
    differing = None if pair.is_same_command else rows.differing_argument(pair.subject, pair.reference, step)
    differing = differing if differing and differing.has_rows else None
    if differing and not differing.may_be_padding:
        return _with(problem, _input_differs(differing))
    is_compiled = bool(subject.features.graphs)
    if is_compiled and not subject.features.compiled_modules:
        return _with(problem, say(Hint.IN_COMPILED_FUNCTION, function=subject.features.compiled_function))
    try:
        own, theirs = (_tapped(runner, trace, step, is_compiled) for trace in (subject, pair.reference))
    except (ScriptFailed, NoSteps, CannotCheck):
        return problem
    alignment = pair.reference.spec.alignment
    tolerance = limits.TAP_TOLERANCE if pair.precision is FULL else limits.TAP_TOLERANCE_IN_LOW_PRECISION
    taps = TapComparison(aligned(own, alignment), theirs, tolerance)
    if differing and taps.differs_from_the_start:
        return _with(problem, _input_differs(differing))
    if found := taps.first_wrong_module():
        place, ranks = found
        what = f"compiled {place.what}" if is_compiled else place.what
        return _at(problem, replace(place, module=own_name(place.module, alignment), what=what), ranks)
    if is_compiled and (region := _region_of(problem, subject.features.compiled_modules)) is not None:
        place = Location(region, f"compiled {problem.findings[0].label}", taps.sources.get(region))
        return _at(problem, place, problem.blamed_ranks)
    return problem if pair.is_same_command else _with(problem, _outside_the_modules(taps, pair, problem))


def _input_differs(differing: rows.ChangedArgument) -> Statement:
    return say(Hint.INPUT_DIFFERS, argument=differing.argument, ranks=name_ranks(differing.ranks))


def _at(problem: Problem, place: Location, ranks: Sequence[int]) -> Problem:
    """What one module gets wrong is not explained by a count of ranks, or by clipping."""
    ties = [hint for hint in problem.hints if hint.cause is Hint.TIE]
    return replace(problem, hints=[*ties, say(Hint.PLACE, place=place, ranks=name_ranks(ranks))], place=place)


def first_nonfinite_module(runner: Runner, step: int) -> tuple[Location, int] | None:
    """The first module whose output, or in backward whose input's gradient, is not finite, and its rank."""
    with contextlib.suppress(ScriptFailed, NoSteps, CannotCheck):
        trace = runner.rerun(runner.first, Tapped, "tapping modules", steps=step, disable=frozenset({Feature.COMPILE}))
        for number, rank in trace.ranks.items():
            taps = rank.last(TappedModules) or TappedModules()
            for port, before, what in (
                (Port.OUTPUT, Port.INPUT, "output"),
                (Port.INPUT_GRAD, Port.OUTPUT_GRAD, "backward"),
            ):
                spoilt = {tap.module for tap in taps.taps if tap.port is before and not tap.is_finite}
                for tap in taps.taps:
                    if tap.port is port and not tap.is_finite and tap.module not in spoilt:
                        return Location(tap.module, what, taps.sources.get(tap.module)), number
    return None


def _tapped(runner: Runner, trace: Trace, step: int, compiled_only: bool) -> Trace:
    return runner.rerun(trace, Tapped, f"{trace.spec.name}, tapping modules", compiled_only=compiled_only, steps=step)


def _with(problem: Problem, hint: Statement | None) -> Problem:
    return replace(problem, hints=[*problem.hints, hint]) if hint else problem


def _region_of(problem: Problem, compiled: Iterable[str]) -> str | None:
    name = problem.findings[0].name
    return next((region for region in compiled if not region or name.startswith(f"{region}.")), None)


def _outside_the_modules(taps: TapComparison, pair: Pair, problem: Problem) -> Statement | None:
    if not taps.has_gradients or not any(finding.kind.is_gradient for finding in problem.findings):
        return None
    if problem.cause is Cause.LOST_GRADIENTS or any(hint.cause is Hint.TIE for hint in problem.hints):
        return None
    if ranks := taps.ranks_with_other_loss():
        return say(Hint.LABELS_DIFFER) if taps.labels_differ else say(Hint.LOSS_DIFFERS, ranks=name_ranks(ranks))
    ratio = loss_ratio(pair, problem.step or 1)
    common = common_factor(problem.patterns)
    if ratio is not None and common and math.isclose(ratio, common.factor, rel_tol=limits.FACTOR_FIT):
        return say(Hint.LOSS_IS_SCALED)
    # A loss that differs, or a micro-batch that is lost, leaves all modules right too.
    is_after = ratio is not None and math.isclose(ratio, 1, rel_tol=limits.FACTOR_FIT)
    has_evidence = any(hint.cause in _AFTER_BACKWARD for hint in problem.hints)
    return say(Hint.AFTER_BACKWARD if is_after and has_evidence else Hint.NO_PLACE)
