"""`compile`: switching torch.compile off changes nothing."""

from collections.abc import Iterator

from rankwise.audit.compare_runs import compare_runs
from rankwise.audit.results import NotChecked, Result
from rankwise.audit.runner import Runner
from rankwise.audit.trace.spec import Feature


def check(runner: Runner) -> Iterator[Result]:
    given = runner.first
    if not given.features.graphs:
        yield NotChecked("nothing was compiled")
        return
    eager = runner.switched_off(given, Feature.COMPILE)
    if eager.features.graphs or not eager.features.compiled_calls_bypassed:
        yield NotChecked("compile could not be switched off; does the script set a stance of its own?", is_needed=True)
        return
    yield from compare_runs(runner, given, eager, "with compile off")
