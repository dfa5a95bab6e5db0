"""`compile`: what is given to torch.compile runs compiled, and switching that off changes nothing, in any launch."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rankwise.audit.causes import Cause, Hint, Lack, Obstacle, say
from rankwise.audit.compare.steps import compare_runs
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.results import Passed, Problem, Result, cannot_tell, count, lacks
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Compared, Feature
from rankwise.audit.trace.trace import Trace

_CALLED = "with compile off"


def check(runner: Runner) -> Iterator[Result]:
    given = runner.first
    features = given.features
    for function, reason in features.fallbacks:
        yield Problem(say(Cause.FELL_BACK, function=function, reason=reason))
    for function, guard in features.recompile_limits:
        yield Problem(say(Cause.RECOMPILE_LIMIT, function=function, guard=guard))
    if not features.graphs:
        yield lacks(Lack.NOT_COMPILED)
        return
    eager = runner.switched_off(given, Feature.COMPILE)
    if eager.features.graphs or not eager.features.compiled_calls_bypassed:
        yield cannot_tell(Obstacle.COMPILE_STAYS_ON)
        return
    yield from compare_runs(runner, given, eager, _CALLED)
    runs = [0, *(max(own.began.features.graph_runs for own in given.at(step).values()) for step in given.steps)]
    steps = sum(before < after for before, after in itertools.pairwise(runs))
    yield Passed(f"graphs ran in {steps} of {count(given.last_step, 'step')}")
    if given.keys_collide:
        yield from _second_launch(runner, eager)


def _second_launch(runner: Runner, eager: Trace) -> Iterator[Result]:
    hint = say(Hint.CACHE)
    try:
        second = runner.rerun(runner.first, Compared, "second launch", is_second_launch=True)
    except ScriptFailed as failure:
        yield Problem(say(Cause.SECOND_LAUNCH_FAILS, error=failure.message.splitlines()[0]), hints=[hint])
        return
    # Observing its modules would change the graphs, and so their keys.
    for result in compare_runs(runner, second, eager, _CALLED, locates=False):
        if isinstance(result, Problem):
            yield replace(result, hints=[hint, *result.hints])
        else:
            yield Passed("so does a second launch") if isinstance(result, Passed) else result
