"""Plan how to shorten a long epoch, so that an audit's steps cross its end."""

from collections import Counter

from rankwise.audit.runs import ShortEpoch
from rankwise.audit.trace.events import TrainingEnded
from rankwise.audit.trace.trace import Trace

# The short epoch ends this fraction of the steps before the audit does. A script of one epoch still shows most steps.
_STEPS_AFTER_THE_END = 1 / 8


def scouted_steps(trace: Trace) -> int:
    """The steps that the run would have taken, if it stopped early because its epoch is too long. Else 0."""
    return max(
        (finished.scouted_for for rank in trace.ranks.values() for finished in rank.all(TrainingEnded)), default=0
    )


def plan_cut(scout: Trace) -> ShortEpoch | None:
    """Which whole steps to leave out, so that the short last batch and window stay. None if that is in doubt."""
    epochs = set()
    streams = set()
    for rank in scout.ranks.values():
        fetches = [fetch for fetch in rank.at(scout.last_step).activity.fetches if fetch.rows]
        if not fetches:
            continue
        sizes = Counter((fetch.loader_pass, fetch.rows) for fetch in fetches)
        if len(sizes) > 1 or not fetches[0].loader_pass.cuttable_batches:
            return None  # Several loaders would have to be cut alike.
        epochs.add((fetches[0].loader_pass.cuttable_batches, fetches[0].rows, len(fetches)))
        streams.add(tuple(fetch.indices for fetch in fetches))
    if len(epochs) != 1:
        return None
    batches, rows, batches_per_step = epochs.pop()
    steps = scouted_steps(scout)
    kept_steps = steps - max(int(steps * _STEPS_AFTER_THE_END), 1)
    dropped_steps = -(-batches // batches_per_step) - kept_steps
    if dropped_steps < 1 or kept_steps < 2:
        return None
    global_rows = rows * len(streams)
    return ShortEpoch(batches * global_rows, dropped_steps * batches_per_step * global_rows, slack=global_rows)


def is_cut(trace: Trace) -> bool:
    """Whether the run's training epoch was really shortened."""
    return any(fetch.loader_pass.is_cut for rank in trace.ranks.values() for fetch in rank.at(1).activity.fetches)
