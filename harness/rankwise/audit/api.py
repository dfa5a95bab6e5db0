"""An audit from start to end: the first run, the checks in their order, and the verdict."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import replace

from rankwise.audit.checks import CHECKS, Check
from rankwise.audit.epochs import is_cut, plan_cut, scouted_steps
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.launch.launcher import Launcher
from rankwise.audit.options import CheckName, Options
from rankwise.audit.recording import NoSteps, Recordings
from rankwise.audit.report import AuditVerdict, Results, failure_verdict, verdict_of, with_launches
from rankwise.audit.results import CannotCheck, NotChecked, Problem, Result
from rankwise.audit.runner import Runner
from rankwise.audit.soundness import unheld_names
from rankwise.audit.trace.spec import RunSpec
from rankwise.audit.trace.trace import Trace
from rankwise.judge.shard import Key
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind


def audit(options: Options, launcher: Launcher, show: Callable[[str], None]) -> AuditVerdict:
    """`show` gets a line for each run's progress."""
    recordings = Recordings(launcher, options.timeout, show, keeps_tensors=options.keep is not None)
    try:
        verdict = run_checks(Runner(options, recordings))
    finally:
        launcher.discard()
    return with_launches(verdict, recordings.launches, sorted(launcher.files), launcher.notes)


def run_checks(runner: Runner) -> AuditVerdict:
    try:
        first = _first_run(runner)
        ignored = _begin(runner, first)
        results = _results(runner)
        if first.spec.cut:
            results = _without_doubts_about_the_cut(runner, results)
    except NoSteps as ending:
        line, _, output = str(ending).partition("\n")
        raise UsageError(f"{line}, so there is nothing to judge\n{output}".strip()) from None
    except ScriptFailed as failure:
        if not failure.had_started and failure.kind != "hang":
            command = shlex.join(runner.options.command)
            raise UsageError(f"{failure.detail}\n{command} failed before it trained: {failure.message}") from None
        return failure_verdict(runner.options, failure)
    return verdict_of(runner, results, ignored)


def _without_doubts_about_the_cut(runner: Runner, results: Results) -> Results:
    """If shorter epochs could be the cause of all that is wrong, the audit is made again with whole ones."""
    everything = [each for own in results.values() for each in own if isinstance(each, Problem | NotChecked)]
    if not any(each.may_be_the_cut for each in everything):
        return results
    if any(isinstance(each, Problem) and not each.may_be_the_cut for each in everything):
        unsure = NotChecked("it differs in a way that shorter epochs could cause; give --steps")
        return {
            name: [unsure if isinstance(each, Problem) and each.may_be_the_cut else each for each in own]
            for name, own in results.items()
        }
    runner.keep_only()
    runner.release(runner.first)
    _begin(runner, runner.run(_as_given(runner.options)))
    return _results(runner)


def _as_given(options: Options) -> RunSpec:
    return RunSpec(options.command, steps=options.steps, has_reference=options.against is not None)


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
    """It gives the labels of the tensors that `--ignore` leaves out."""
    runner.begin(first)
    keys = [Key(TensorKind.GRAD, name) for step in first.steps for name in first.rates(step)]
    keys += [Key(TensorKind.WEIGHT, name) for name in unheld_names(first)]
    keys += [shard.key for rank in first.ranks.values() for shard in rank.others_before(first.last_step)]
    return runner.ignored.among(list(dict.fromkeys(keys)))


def _results(runner: Runner) -> Results:
    results: Results = {}
    for name, check in CHECKS:
        try:
            results[name] = [NotChecked("skipped")] if name in runner.options.skip else _run_check(runner, name, check)
        except UsageError as refusal:
            # No further run can be made. A fault that was found stands.
            if not any(isinstance(each, Problem) for own in results.values() for each in own):
                raise
            return {each: results.get(each, [NotChecked(str(refusal).splitlines()[0])]) for each, _ in CHECKS}
    return results


def _run_check(runner: Runner, name: CheckName, check: Check) -> list[Result]:
    """One check's trouble does not stop the others."""
    results: list[Result] = []
    # Many a script is compiled or recomputed because it does not fit into memory otherwise.
    is_needed = name not in (CheckName.COMPILE, CheckName.RECOMPUTE)
    try:
        results.extend(check(runner))
    except CannotCheck as obstacle:
        results.append(obstacle.result)
    except NoSteps as ending:
        results.append(NotChecked(str(ending).splitlines()[0], is_needed=True, may_be_the_cut=True))
    except ScriptFailed as failure:
        if failure.is_out_of_memory:
            results.append(NotChecked(f'the run "{failure.run}" ran out of memory; try a smaller batch', is_needed))
        else:
            reason = f'the run "{failure.run}" failed: {failure.message.splitlines()[0]}'
            results.append(NotChecked(reason, is_needed=True, may_be_the_cut=True, failure=failure))
    return results
