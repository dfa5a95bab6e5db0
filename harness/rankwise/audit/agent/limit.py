"""How many steps a run takes, and whether its records will fit on the disk."""

import shutil
from collections import Counter
from pathlib import Path

from rankwise.audit.agent.context import Context
from rankwise.audit.limits import DEFAULT_STEPS, DISK_BUDGET, MAX_SKIPPED_STEPS, MIN_STEPS
from rankwise.audit.runs import First, Rerun, RunSpec
from rankwise.audit.trace.events import Activity, Stepped
from rankwise.records.errors import UsageError

# For each step, the first run keeps its weights and gradients, and at most four other runs keep their gradients.
_COPIES_IN_FIRST_RUN = 2
_COPIES_AT_MOST = _COPIES_IN_FIRST_RUN + 4
# By its end, a loader that fetches ahead has settled to one step's batches for each step.
_FIRST_STEADY_STEP = 2


class StepLimit:
    """Decides after each step whether the run goes on, and tells the launcher."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spec = context.spec
        # 0 until training starts.
        self.steps = 0
        # Set if the run stops early, since its epoch is too long: the steps that it would have taken.
        self.scouted_for = 0
        self._trained_bytes = 0
        self._skipped: set[int] = set()
        self._steady_step: list[Activity] = []

    def start(self, trained_bytes: int, other_bytes: int) -> None:
        self._trained_bytes = trained_bytes
        self.steps = self.spec.steps or steps_within_budget(trained_bytes)
        if isinstance(self.spec, First):
            require_disk(self.context.run.folder, self.spec, self.steps, trained_bytes, other_bytes)
        self.context.process.update(limit=self.steps)

    def see(self, call: Stepped) -> None:
        if call.skipped:
            self._skipped.add(call.step)
        if call.step == _FIRST_STEADY_STEP:
            self._steady_step.append(call.activity)

    def end_step(self) -> bool:
        """Whether the step that has just ended is the last."""
        step = self.context.step
        process = self.context.process
        if isinstance(self.spec, First) and self.spec.steps is None and step == _FIRST_STEADY_STEP:
            activity = Activity.joined(self._steady_step)
            self.steps = steps_within_budget(self._trained_bytes, _row_bytes(activity) * process.progress.world_size)
            if self.spec.scouts and _has_long_epoch(activity, self.steps):
                self.scouted_for = self.steps
                process.update(steps=step, limit=step)
                return True
        # A step that a scaler skips does not count, except where the followed run has counted already.
        skipped = 0 if isinstance(self.spec, Rerun) else min(len(self._skipped), MAX_SKIPPED_STEPS)
        process.update(steps=step, limit=self.steps + skipped)
        return step >= self.steps + skipped


def steps_within_budget(trained_bytes: int, row_bytes: int = 0) -> int:
    """The default number of steps, from the bytes of the trained weights and of one step's rows."""
    step_bytes = max(_COPIES_AT_MOST * trained_bytes + row_bytes, 1)
    return max(MIN_STEPS, min(DISK_BUDGET // step_bytes, DEFAULT_STEPS))


def require_disk(folder: Path, spec: RunSpec, steps: int, trained_bytes: int, other_bytes: int) -> None:
    """Refuse to start if the records will not fit. This counts one rerun, or two with a reference."""
    copies = _COPIES_IN_FIRST_RUN + (2 if spec.has_reference else 1)
    needed = other_bytes + trained_bytes * (1 + copies * steps)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UsageError(
            f"the records of {steps} steps need about {needed / 1e9:.2g} GB, and the disk of {folder.parents[1]} has"
            f" {free / 1e9:.2g} GB free; set TMPDIR to a larger disk, or give fewer --steps"
        )


def _row_bytes(activity: Activity) -> int:
    samples = sum(fetch.samples.nbytes for fetch in activity.fetches if fetch.samples)
    return samples + sum(draw.values.nbytes for draw in activity.draws)


def _has_long_epoch(activity: Activity, steps: int) -> bool:
    """Whether a loader that can be cut would not end within `steps`, to judge by what one step fetched."""
    batches = Counter(fetch.loader_pass for fetch in activity.fetches if fetch.rows)
    fed = {number for forward in activity.forwards if forward.with_gradients for number in forward.passes}
    return any(
        (each.cuttable_batches or 0) > (steps - 1) * count and (each.number in fed or not activity.forwards)
        for each, count in batches.items()
    )
