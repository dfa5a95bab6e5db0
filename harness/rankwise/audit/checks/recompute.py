"""`recompute`: switching the recomputation of activations off changes nothing."""

from collections.abc import Iterator

from rankwise.audit.causes import Lack, Obstacle
from rankwise.audit.compare.steps import compare_runs
from rankwise.audit.results import Result, cannot_tell, lacks
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Feature


def check(runner: Runner) -> Iterator[Result]:
    if not runner.first.features.recomputations:
        yield lacks(Lack.NOT_RECOMPUTED)
        return
    # What compile changes is the other check's to blame.
    given = runner.without(Feature.COMPILE)
    if given.features.graphs:
        yield cannot_tell(Obstacle.NEEDS_COMPILE)
        return
    plain = runner.switched_off(given, Feature.RECOMPUTE)
    if not plain.features.recomputations:
        yield cannot_tell(Obstacle.RECOMPUTATION_STAYS_ON)
        return
    yield from compare_runs(runner, given, plain, "with recomputation off")
