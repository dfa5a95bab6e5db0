"""Read and check `@pytest.mark.ranks`."""

import difflib
from collections.abc import Generator
from dataclasses import dataclass

import pytest

from rankwise.ranks.pool import DEFAULT_TIMEOUT, checked_timeout
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape, rank_count

# The name of a plugin that only a rank's pytest has.
RANK_SESSION = "rankwise-rank-session"
# Set only in a rank.
RANK_CONTEXT = pytest.StashKey[RankContext]()
# The node id as collected; xdist's loadgroup changes it later.
COLLECTED_AS = pytest.StashKey[str]()
TORCH_HARNESS = "torch.testing._internal.common_distributed"
_STARTS_OWN_RANKS = ("MultiProcessTestCase", "MultiProcContinuousTest", "MultiThreadedTestCase")


@dataclass(frozen=True)
class RanksSpec:
    """What a test's marker asks for."""

    shape: MeshShape
    timeout: float
    # Whether each rank imports its libraries itself too.
    spawn: bool
    simulate: bool


def _closest_marker(item: pytest.Item) -> pytest.Mark | None:
    """The `ranks` mark that applies: a parameter's before the function's, and a subclass's before its base's.

    pytest's own `get_closest_marker` has both the other way round.
    """
    marks = list(item.callspec.marks) if hasattr(item, "callspec") else []
    for node in item.iter_parents():
        for cls in node.obj.__mro__ if isinstance(node, pytest.Class) else ():
            own = vars(cls).get("pytestmark", [])
            marks += [getattr(mark, "mark", mark) for mark in (own if isinstance(own, list) else [own])]
        marks += node.own_markers
    return next((mark for mark in marks if mark.name == "ranks"), None)


def torch_base_class(item: pytest.Item) -> str | None:
    """The name of torch's multi-process test class from which the test's class derives, if it does."""
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    return next((b.__name__ for b in bases if b.__module__ == TORCH_HARNESS and b.__name__ in _STARTS_OWN_RANKS), None)


def refuse_torch_base_class(item: pytest.Item) -> None:
    """Refuse a marker on such a class. It replaces each test with a wait for processes or threads of its own."""
    if base := torch_base_class(item):
        raise UsageError(
            f"this class derives from torch's {base}, which starts ranks of its own, so the test's body would not run"
            " on the marker's. Remove the ranks marker and pass --ranks-adopt; or derive from unittest.TestCase or"
            " torch's TestCase instead, and delete _spawn_processes() and init_process_group()"
        )


def read_spec(item: pytest.Item) -> RanksSpec | None:
    """Check and read a test's marker. None if it has none."""
    mark = _closest_marker(item)
    if mark is None:
        return None
    axes = dict(mark.kwargs)
    default = item.config.getoption("ranks_timeout")
    timeout = checked_timeout(axes.pop("timeout", DEFAULT_TIMEOUT if default is None else default))
    switches = {name: axes.pop(name, False) for name in ("spawn", "simulate")}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be True or False, not {value!r}")
    for name in axes:
        if meant := difflib.get_close_matches(name, ("timeout", *switches), 1, 0.7):
            raise UsageError(f"{name!r} would be a mesh axis; did you mean {meant[0]}?")
    if len(mark.args) > 1 or not (mark.args or axes):
        raise UsageError("give one rank count or a mesh, as in ranks(4) or ranks(dp=2, tp=2)")
    count = rank_count(mark.args[0], "the number of ranks") if mark.args else None
    shape = MeshShape.of(axes or {"dp": count})
    if count not in (None, shape.world_size):
        raise UsageError(f"{count} ranks disagree with the mesh {shape}, which has {shape.world_size}")
    if not switches["simulate"]:
        shape.refuse_if_too_large_to_run("; add simulate=True")
    return RanksSpec(shape, timeout, **switches)


class MarkerReader:
    """The plugin that makes a bad marker a collection error, and keeps a marked test from running without ranks."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        problems = []
        for node in report.result or ():
            if isinstance(node, pytest.Item):
                node.stash[COLLECTED_AS] = node.nodeid
                try:
                    read_spec(node)
                except UsageError as error:
                    problems.append(f"{node.nodeid}: bad ranks marker: {error}")
        if problems:
            return pytest.CollectReport(report.nodeid, "failed", "\n".join(problems), None, report.sections)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # Another plugin may have taken over the protocol; one process alone must not pass for several ranks.
        if item.get_closest_marker("ranks") and RANK_CONTEXT not in item.config.stash:
            pytest.fail("this `ranks` test was about to run in the pytest process itself, not on ranks", pytrace=False)
        return (yield)
