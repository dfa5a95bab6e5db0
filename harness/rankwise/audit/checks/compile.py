"""`compile`: switching torch.compile off changes nothing, in the first launch or in a later one."""

from collections.abc import Iterator
from dataclasses import replace

from rankwise.audit.causes import Cause, say
from rankwise.audit.compare_runs import compare_runs
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.results import NotChecked, Passed, Problem, Result
from rankwise.audit.runner import Runner
from rankwise.audit.trace.spec import Feature
from rankwise.audit.trace.trace import Trace

_CALLED = "with compile off"


def check(runner: Runner) -> Iterator[Result]:
    given = runner.first
    if not given.features.graphs:
        yield NotChecked("nothing was compiled")
        return
    eager = runner.switched_off(given, Feature.COMPILE)
    if eager.features.graphs or not eager.features.compiled_calls_bypassed:
        yield NotChecked("compile could not be switched off; does the script set a stance of its own?", is_needed=True)
        return
    results = list(compare_runs(runner, given, eager, _CALLED))
    yield from results
    if given.keys_collide and not any(isinstance(each, Problem) for each in results):
        yield from _second_launch(runner, eager)


def _second_launch(runner: Runner, eager: Trace) -> Iterator[Result]:
    hint = say(Cause.CACHE)
    try:
        second = runner.rerun(runner.first, "second launch", is_second_launch=True)
    except ScriptFailed as failure:
        yield Problem(say(Cause.SECOND_LAUNCH_FAILS, error=failure.message.splitlines()[0]), hints=[hint])
        return
    # Observing its modules would change the graphs, and so their keys.
    for result in compare_runs(runner, second, eager, _CALLED, locates=False):
        if isinstance(result, Problem):
            yield replace(result, hints=[hint, *result.hints])
        else:
            yield Passed("so does a second launch") if isinstance(result, Passed) else result
