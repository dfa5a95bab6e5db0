"""What torch's harness holds in place of its processes and queues. They start nothing."""

from collections.abc import Callable
from typing import Any

from rankwise.plugin.adopt.in_rank import ProcessCall


class FakeProcess:
    """A fake `multiprocessing.Process`, which only keeps the call that it was given."""

    def __init__(self, *, target: Callable[..., None], args: Any, kwargs: Any = None, **_: Any) -> None:
        self.call = ProcessCall(target, tuple(args), kwargs or {})
        self.exitcode: int | None = None
        # No number, so that no signal can go astray.
        self.pid = object()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def start(self, *_: Any) -> None:
        pass

    join = terminate = kill = close = start

    def without_channels(self, count: int) -> ProcessCall:
        """The call without its last `count` arguments, which are the pipes or queues to the process."""
        return ProcessCall(self.call.target, self.call.args[:-count], self.call.kwargs)


class Queue:
    """A fake `multiprocessing.Queue`, whose two methods can be replaced."""

    def __init__(self) -> None:
        self.put: Callable[[Any], None] = lambda value: None
        self.get: Callable[..., Any] = lambda *args, **kwargs: None
