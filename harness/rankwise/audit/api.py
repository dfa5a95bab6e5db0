"""An audit from start to end: the first run, the checks in their order, and the verdict."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import replace

from rankwise.audit.causes import Lack, Obstacle, say
from rankwise.audit.checks import CHECKS, Check
from rankwise.audit.compare.soundness import unheld_names
from rankwise.audit.data import rows
from rankwise.audit.data.epochs import is_cut, plan_cut, scouted_steps
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.launch.launcher import Launcher
from rankwise.audit.options import AuditOptions
from rankwise.audit.recording import NoSteps, Recordings
from rankwise.audit.report import AuditVerdict, Results, failure_verdict, verdict_of
from rankwise.audit.results import (
    CannotCheck,
    Caution,
    Inconclusive,
    NotApplicable,
    Passed,
    Problem,
    Result,
    cannot_tell,
    lacks,
)
from rankwise.audit.runner import Runner
from rankwise.audit.runs import First
from rankwise.audit.trace.trace import Trace
from rankwise.judge.shard import Key
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind


def audit(
    options: AuditOptions, launcher: Launcher, show: Callable[[str], None], tell: Callable[[str], None]
) -> AuditVerdict:
    """`show` gets a line for each run's progress, and `tell` what should stay on the screen."""
    recordings = Recordings(launcher, options.timeout, show, keeps_tensors=options.keep is not None)
    try:
        verdict = run_checks(Runner(options, recordings, tell))
    finally:
        launcher.discard()
    notes = (*verdict.notes, *launcher.notes)
    return replace(verdict, runs=tuple(recordings.launches), files=tuple(sorted(launcher.files)), notes=notes)


def run_checks(runner: Runner) -> AuditVerdict:
    try:
        first = _first_run(runner)
        ignored = _begin(runner, first)
        results = _results(runner)
        if first.spec.cut:
            results = _without_doubts_about_the_cut(runner, results)
    except NoSteps as ending:
        raise UsageError(f"{ending.message}, so there is nothing to judge\n{ending.output}".strip()) from None
    except ScriptFailed as failure:
        if not failure.had_started and failure.kind != "hang":
            command = shlex.join(runner.options.command)
            raise UsageError(f"{failure.detail}\n{command} failed before it trained: {failure.message}") from None
        return failure_verdict(runner.options, failure)
    return verdict_of(runner, results, ignored)


def _without_doubts_about_the_cut(runner: Runner, results: Results) -> Results:
    """If shorter epochs could be the cause of all that is wrong, the audit is made again with whole ones."""
    everything = [each for own in results.values() for each in own if isinstance(each, Problem | Inconclusive)]
    if not any(each.may_be_the_cut for each in everything):
        return results
    if any(isinstance(each, Problem) and not each.may_be_the_cut for each in everything):
        unsure = cannot_tell(Obstacle.PERHAPS_THE_CUT)
        return {
            name: [unsure if isinstance(each, Problem) and each.may_be_the_cut else each for each in own]
            for name, own in results.items()
        }
    end = min(rows.epoch_starts(runner.first), default=runner.first.last_step)
    runner.keep_only()
    runner.release(runner.first)
    _begin(runner, runner.run(_as_given(runner.options)))
    again = _results(runner)
    # What whole epochs no longer reach, such as a save or an epoch's end, stays in doubt.
    for name, own in results.items():
        doubted = [each for each in own if isinstance(each, Problem | Inconclusive) and each.may_be_the_cut]
        is_later = any(isinstance(each, Problem) and (each.step or 0) > end for each in doubted)
        if (doubted and _has(again[name], NotApplicable)) or (is_later and not rows.epoch_starts(runner.first)):
            again[name].append(cannot_tell(Obstacle.PERHAPS_THE_CUT))
    return again


def _has(results: list[Result], kind: type[Result]) -> bool:
    return any(isinstance(each, kind) for each in results)


def _as_given(options: AuditOptions) -> First:
    return First(command=options.command, steps=options.steps, has_reference=options.against is not None)


def _first_run(runner: Runner) -> Trace:
    """By default, a run that finds its epoch too long stops at once, and one with shorter epochs takes its place."""
    options = runner.options
    scout = runner.run(replace(_as_given(options), scouts=options.steps is None))
    if not scouted_steps(scout):
        return scout
    runner.release(scout)
    if cut := plan_cut(scout):
        # A failure may be the cut's doing. If it is the script's own, the run with whole epochs shows it too.
        with contextlib.suppress(ScriptFailed, NoSteps):
            shortened = runner.run(replace(_as_given(options), name="epochs shortened", cut=cut))
            if is_cut(shortened):
                return shortened
            runner.release(shortened)
    return runner.run(_as_given(options))


def _begin(runner: Runner, first: Trace) -> tuple[str, ...]:
    """Make `first` the audited run, and give the labels of the tensors that `--ignore` leaves out."""
    runner.begin(first)
    keys = [Key(TensorKind.GRAD, name) for step in first.steps for name in first.rates(step)]
    keys += [Key(TensorKind.WEIGHT, name) for name in unheld_names(first)]
    keys += [shard.key for rank in first.ranks.values() for shard in rank.others_before(first.last_step)]
    return runner.ignored.among(list(dict.fromkeys(keys)))


def _results(runner: Runner) -> Results:
    results: Results = {}
    for name, check in CHECKS:
        try:
            results[name] = [lacks(Lack.SKIPPED)] if name in runner.options.skip else _run_check(runner, check)
        except UsageError as refusal:
            # No further run can be made. A fault that was found stands.
            if not any(_has(own, Problem) for own in results.values()):
                raise
            refused = cannot_tell(Obstacle.NO_RUN, error=str(refusal).splitlines()[0])
            return {each: results.get(each, [refused]) for each, _ in CHECKS}
    return results


def _run_check(runner: Runner, check: Check) -> list[Result]:
    """A check ends at its first problem that the user has not accepted. Its trouble does not stop the others."""
    results: list[Result] = []
    accepted = set()
    try:
        for result in check(runner):
            if isinstance(result, Problem) and runner.accepts(result):
                if result.cause not in accepted:
                    results.append(Caution(f"accepted as {result.cause.name.lower()}: {result.what}"))
                accepted.add(result.cause)
            elif isinstance(result, Problem):
                runner.announce(result)
                results.append(result)
                if not result.is_one_of_several:
                    break
            elif _has(results, Problem):
                break
            elif not (accepted and isinstance(result, Passed)):
                results.append(result)
    except CannotCheck as obstacle:
        results.append(obstacle.result)
    except NoSteps as ending:
        results.append(cannot_tell(Obstacle.NO_RUN, may_be_the_cut=True, error=ending.message))
    except ScriptFailed as failure:
        if failure.is_out_of_memory:
            results.append(cannot_tell(Obstacle.OUT_OF_MEMORY, run=failure.run))
        else:
            why = say(Obstacle.RUN_FAILED, run=failure.run, error=failure.message.splitlines()[0])
            results.append(Inconclusive(why, may_be_the_cut=True, failure=failure))
    is_excused = accepted and not _has(results, NotApplicable)
    return [*results, Passed("no fault but the accepted one")] if is_excused else results
