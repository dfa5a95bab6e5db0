"""The checks, in the order in which they run. Each is a module with one function, `check(runner)`.

It yields its problems in the order of their causes, and then its pass. It is resumed only after an accepted problem.
"""

from collections.abc import Callable, Iterator

from rankwise.audit.checks import (
    compile,
    data,
    finite,
    optimizer,
    recompute,
    reference,
    replicas,
    resume,
    resume_data,
    start,
)
from rankwise.audit.options import CheckName
from rankwise.audit.results import Result
from rankwise.audit.runner import Runner

Check = Callable[[Runner], Iterator[Result]]

CHECKS: tuple[tuple[CheckName, Check], ...] = (
    (CheckName.FINITE, finite.check),
    (CheckName.OPTIMIZER, optimizer.check),
    (CheckName.REPLICAS, replicas.check),
    (CheckName.DATA, data.check),
    (CheckName.COMPILE, compile.check),
    (CheckName.RECOMPUTE, recompute.check),
    (CheckName.START, start.check),
    (CheckName.REFERENCE, reference.check),
    (CheckName.RESUME, resume.check),
    (CheckName.RESUME_DATA, resume_data.check),
)
