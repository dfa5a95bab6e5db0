"""`recompute`: switching the recomputation of activations off changes nothing."""

from collections.abc import Iterator

from rankwise.audit.compare_runs import compare_runs
from rankwise.audit.results import NotChecked, Result
from rankwise.audit.runner import Runner
from rankwise.audit.trace.spec import Feature


def check(runner: Runner) -> Iterator[Result]:
    if not runner.first.features.recomputations:
        yield NotChecked("no activations were recomputed")
        return
    # What compile changes is the other check's to blame.
    given = runner.without(Feature.COMPILE)
    if given.features.graphs:
        yield NotChecked("recomputation cannot be switched off in compiled code, and the script needs compile")
        return
    plain = runner.switched_off(given, Feature.RECOMPUTE)
    if not plain.features.recomputations:
        yield NotChecked("recomputation could not be switched off: no call of it was bypassed", is_needed=True)
        return
    yield from compare_runs(runner, given, plain, "with recomputation off")
