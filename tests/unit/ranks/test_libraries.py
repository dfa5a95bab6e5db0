import sys

from rankwise.ranks import libraries
from rankwise.ranks.host import this_startup
from rankwise.ranks.protocol import Job
from rankwise.ranks.variables import ReadVariables


def test_a_parent_that_fails_to_import_the_compile_stack_forks_no_rank(monkeypatch):
    def fail(part):
        raise ImportError("planted")

    monkeypatch.setattr(libraries, "warm_up", fail)
    monkeypatch.setattr(libraries.Libraries, "_after_imports", lambda *_: None)
    monkeypatch.setattr(libraries.gc, "disable", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    variables = ReadVariables()
    variables.stop()
    parent = libraries.Libraries(this_startup(), variables)
    parent.load(Job((), b"", ("compile",), seed=0))
    assert "ImportError('planted')" in parent.spawn_reason
