"""How many steps a run takes, and whether its records will fit on the disk."""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rankwise.audit.trace.events import Activity
from rankwise.audit.trace.spec import DEFAULT_STEPS, MIN_STEPS, RunSpec
from rankwise.records.errors import UsageError

DISK_BUDGET = 4 << 30
# For each step, the first run keeps its weights and gradients, and at most four other runs keep their gradients.
_COPIES_IN_FIRST_RUN = 2
_COPIES_AT_MOST = _COPIES_IN_FIRST_RUN + 4


def steps_within_budget(trained_bytes: int, row_bytes: int = 0) -> int:
    """The default number of steps, from the bytes of the trained weights and of one step's rows."""
    step_bytes = max(_COPIES_AT_MOST * trained_bytes + row_bytes, 1)
    return max(MIN_STEPS, min(DISK_BUDGET // step_bytes, DEFAULT_STEPS))


def require_disk(folder: Path, spec: RunSpec, steps: int, trained_bytes: int, other_bytes: int) -> None:
    """Before the first record. The reruns are not known yet, so it counts one, or two with a reference."""
    copies = _COPIES_IN_FIRST_RUN + (2 if spec.has_reference else 1)
    needed = other_bytes + trained_bytes * (1 + copies * steps)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UsageError(
            f"the records of {steps} steps need about {needed / 1e9:.2g} GB, and the disk of {folder.parents[1]} has"
            f" {free / 1e9:.2g} GB free; set TMPDIR to a larger disk, or give fewer --steps"
        )


def row_bytes(activity: Activity) -> int:
    stored: Iterable[object] = [*(fetch.samples for fetch in activity.fetches), *(d.values for d in activity.draws)]
    return sum(getattr(each, "nbytes", 0) for each in stored)


def has_long_epoch(activity: Activity, steps: int) -> bool:
    """From what one step fetched: whether a loader that can be cut would not end within so many steps."""
    batches = Counter(fetch.loader_pass for fetch in activity.fetches if fetch.rows)
    fed = {number for forward in activity.forwards if forward.with_gradients for number in forward.passes}
    return any(
        (each.cuttable_batches or 0) > (steps - 1) * count and (each.number in fed or not activity.forwards)
        for each, count in batches.items()
    )
