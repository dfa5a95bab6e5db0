"""Runs in the script's process: do the ranks exchange activations? Only then may each hold other weights by design."""

import time

import torch.distributed as dist

from rankwise.internals import flight_recorder

# All that replicas need, as long as it happens outside the model's forward.
_FOR_REPLICAS = ("all_reduce", "allreduce", "broadcast", "barrier")


class Exchanges:
    """It looks only between `start` and `stop`, which are around the first steps."""

    def __init__(self) -> None:
        self.seen = False
        self._since: int | None = None
        self._is_over = False
        if dist.is_available():
            flight_recorder.on_send(self._note_send)

    def _note_send(self) -> None:
        self.seen |= self._since is not None

    def start(self) -> None:
        if self._since is None and not self._is_over and dist.is_available() and dist.is_initialized():
            self._since = time.time_ns()

    def look(self, *, after_forward: bool) -> None:
        """At what was issued since the last look."""
        if self._since is None or self.seen:
            return
        issued, self._since = flight_recorder.operations_since(self._since), time.time_ns()
        harmless = ("broadcast",) if after_forward else _FOR_REPLICAS  # DDP broadcasts its buffers in forward.
        self.seen = any(not any(word in operation for word in harmless) for operation in issued)

    def stop(self) -> None:
        self._since, self._is_over = None, True
