"""Watch one run until its ranks have taken their steps."""

import time
from collections.abc import Callable, Mapping

from rankwise.audit.launch.failure import Postmortem, has_vanished
from rankwise.audit.launch.inject import unrecorded_torch
from rankwise.audit.limits import BUSY_TIMEOUTS, STEPS_BEHIND
from rankwise.audit.runs import Run
from rankwise.audit.trace.messages import Broken, Raised, Refusal, TorchImported, TrainingProgress, messages
from rankwise.records.errors import UsageError

_POLL_SECONDS = 0.1
_SEARCH_SECONDS = 0.5
# After the ranks that train are done, or one has raised, the others get this long.
_GRACE_SECONDS = 5


class Watch:
    def __init__(self, run: Run, poll: Callable[[], int | None], show_step: Callable[[int], None]) -> None:
        """`poll` gives the command's exit status, once it has one."""
        self.run = run
        self.poll = poll
        self.show_step = show_step
        self.progress: dict[int, TrainingProgress] = {}
        self.steps = 0
        self._importers = 0
        self._looked_at = self._changed_at = self._searched_at = time.monotonic()
        self._trouble_since: float | None = None

    def until_done(self, timeout: float) -> Mapping[int, TrainingProgress]:
        """How each process stood at the end, by its id.

        It raises `ScriptFailed`, or a `UsageError` for a script that the audit cannot follow.
        """
        asked_at = 0.0
        while True:
            status = self.poll()
            self._look()
            if self._is_complete():
                return self.progress
            if status is not None or self._is_over():
                if failure := Postmortem(self.run).failure(status):
                    raise failure
                return self.progress
            if self._quiet_seconds > timeout and self._looked_at > asked_at + timeout:
                asked_at = self._looked_at
                postmortem = Postmortem(self.run)
                stuck = postmortem.stuck_ranks()
                is_waiting = all(postmortem.waits_for_others(*each) for each in stuck.items())
                is_busy = any(progress.is_busy for progress in self.progress.values())
                if is_waiting or not is_busy or self._quiet_seconds > timeout * BUSY_TIMEOUTS:
                    raise postmortem.hang(timeout, stuck)
            time.sleep(_POLL_SECONDS)

    @property
    def _quiet_seconds(self) -> float:
        return self._looked_at - self._changed_at

    def _look(self) -> None:
        for refusal in messages(self.run, Refusal).values():
            raise UsageError(refusal.text)
        now = time.monotonic()
        self._looked_at = now
        progress = messages(self.run, TrainingProgress)
        importers = self._importers if progress else len(messages(self.run, TorchImported))
        if progress != self.progress or importers != self._importers:
            self._changed_at = now
        self.progress = progress
        self._importers = importers

        training = [each.rank for each in progress.values() if each.steps]
        if len(set(training)) < len(training):
            raise UsageError("several processes train as the same rank; audit one training run at a time")
        steps = min((each.steps for each in progress.values() if each.steps), default=0)
        if steps > self.steps:
            self.steps = steps
            self.show_step(steps)
        if not progress and now > self._searched_at + _SEARCH_SECONDS:
            # Training without the agent would go on to its end.
            if cause := unrecorded_torch(self.run):
                raise UsageError(cause)
            self._searched_at = time.monotonic()

    def _has_its_steps(self, progress: TrainingProgress) -> bool:
        """Pipeline stages differ in size, and so perhaps in their limits. The lowest holds for all."""
        lowest = min((each.limit for each in self.progress.values() if each.limit), default=0)
        return progress.is_done or (progress.limit or 0) > progress.steps >= lowest > 0

    def _is_complete(self) -> bool:
        done = {each.rank for each in self.progress.values() if self._has_its_steps(each)}
        return bool(done) and len(done) >= max(each.world_size for each in self.progress.values())

    def _is_over(self) -> bool:
        """Whether no more is to come, though the command is still there."""
        died = any(each.status or has_vanished(pid, each) for pid, each in self.progress.items())
        if any([died, messages(self.run, Raised), messages(self.run, Broken)]):
            self._trouble_since = self._trouble_since or self._looked_at
            return self._looked_at > self._trouble_since + _GRACE_SECONDS
        self._trouble_since = None
        through = [each for each in self.progress.values() if self._has_its_steps(each) or each.status == 0]
        if not any(each.steps or each.is_done for each in through):
            return False
        # A rank that has run as many backwards as those, and is far behind in steps, is not going to catch up.
        backwards = min(each.backwards for each in through)
        steps = min(each.steps for each in through)
        is_all_through = all(
            each in through
            or (each.backwards >= backwards and each.steps <= steps - STEPS_BEHIND)
            or not each.has_optimizer
            for each in self.progress.values()
        )
        return is_all_through and self._quiet_seconds > _GRACE_SECONDS
