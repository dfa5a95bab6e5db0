"""Stop the script once it has saved, and start it again on those files."""

import bisect
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.audit import rows
from rankwise.audit.epochs import is_cut
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.launch.launcher import shown
from rankwise.audit.pair import shard_stats
from rankwise.audit.recording import NoSteps
from rankwise.audit.results import CannotCheck
from rankwise.audit.runner import Runner
from rankwise.audit.trace.events import State
from rankwise.audit.trace.spec import Focus
from rankwise.audit.trace.store import Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.rule import FULL
from rankwise.sandbox.uses import FileUse

# The resumed run takes up to so many steps.
_STEPS = 12
# Files that are written together are a save if they have this fraction of the trained weights' bytes.
_LEAST_FRACTION = 0.25
# A lost schedule or a lost optimizer shows better after a few steps.
_PREFERRED_STEP = 3
# So many small tensors tell which step's weights were loaded.
_TELLING_TENSORS = 4


@dataclass(frozen=True)
class Resumption:
    # How many steps had been taken at the save, and the file as a verdict names it.
    step: int
    file: str
    # The run that was stopped there, with its state before the next step.
    stopped: Trace
    resumed: Trace

    def follows_a_cut_epoch(self, first: Trace) -> bool:
        """If so, a script that works out its epoch from the data set's length resumes in the wrong one."""
        return is_cut(first) and any(start <= self.step for start in rows.epoch_starts(first))

    def steps(self, first: Trace) -> list[tuple[int, int]]:
        """Each resumed step and the first run's that it stands for, until a scaler skips one."""
        pairs = []
        for own in range(1, min(self.resumed.last_step, first.last_step - self.step) + 1):
            if self.resumed.overflowed(own) or first.overflowed(self.step + own):
                break
            pairs.append((own, self.step + own))
        return pairs


def resumption(runner: Runner) -> Resumption:
    first = runner.first
    is_asked = runner.options.resume_with is not None
    advice = "" if is_asked else "; give --resume-with"
    found = _step_of_save(first)
    if found is None:
        reason = f"the script saved nothing before its step {first.last_step}"
        raise CannotCheck(reason, is_asked)
    step, saved = found
    runner.keep_only()
    stopped = _stopped_after(runner, step)
    command = runner.options.resume_with or first.spec.command
    steps = min(first.last_step - step, _STEPS)
    try:
        resumed = runner.run(
            replace(stopped.spec, name="resumed", command=command, follows=None, steps=steps, focus=Focus.RESUME)
        )
    except (ScriptFailed, NoSteps) as failure:
        why = failure.message if isinstance(failure, ScriptFailed) else str(failure)
        reason = f"it saved {_name(saved)}, but did not train again on those files ({why.splitlines()[0]}){advice}"
        raise CannotCheck(reason, is_asked, may_be_the_cut=is_asked) from None

    began, loaded_by = _began_ns(stopped), _began_ns(resumed, latest=True)
    read = {
        use.path: use
        for use in resumed.read
        if began <= use.modified_ns <= _launched_ns(resumed) and use.at_ns < loaded_by
    }
    if sum(use.size for use in read.values()) < _LEAST_FRACTION * _trained_bytes(first):
        raise CannotCheck(f"it saved {_name(saved)} but did not read it{advice}", is_asked)
    # A save in the background is seen later than it was made.
    loaded = _step_of_weights(first, resumed, step)
    if loaded != step:
        runner.keep_only(resumed)
        stopped = _stopped_after(runner, loaded)
    return Resumption(loaded, _name(list(read.values())), stopped, resumed)


def _stopped_after(runner: Runner, step: int) -> Trace:
    return runner.rerun(runner.first, "stopped after a save", focus=Focus.SAVE, steps=step + 1)


def _trained_bytes(trace: Trace) -> int:
    shards = (shard for rank in trace.ranks.values() for shard in rank.started.weights)
    return sum({(shard.key, shard.box): shard.tensor.nbytes for shard in shards if shard.tensor}.values())


def _step_of_save(trace: Trace) -> tuple[int, list[FileUse]] | None:
    """The first step by which every kind of save has been made, such as best.pt and last.pt, and that step's files."""
    ends = [min(own.calls[-1].at_ns for own in trace.at(step).values()) for step in trace.steps]
    by_step: dict[int, list[FileUse]] = {}
    for use in trace.written:
        by_step.setdefault(bisect.bisect(ends, use.at_ns), []).append(use)
    least = _LEAST_FRACTION * _trained_bytes(trace)
    saves = {
        step: uses
        for step, uses in sorted(by_step.items())
        if 0 < step < trace.last_step and sum(u.size for u in uses) >= least
    }
    if not saves:
        return None
    kinds: dict[str, int] = {}
    for step, uses in saves.items():
        largest = max(use.size for use in uses)
        for use in (use for use in uses if use.size >= _LEAST_FRACTION * largest):
            kinds.setdefault(_kind_of(use.path), step)
    # Names that differ in every save, as temporary ones do, tell nothing.
    earliest = max(kinds.values()) if len(kinds) < len(saves) or len(saves) < _PREFERRED_STEP else 0
    later = [step for step in saves if step >= earliest]
    step = next((step for step in later if step >= _PREFERRED_STEP), later[0])
    return step, saves[step]


def _kind_of(path: str) -> str:
    return re.sub(r"[\d.]+", "", path)


def _name(uses: list[FileUse]) -> str:
    """The largest file, or the folder of several that are about as large."""
    largest = max(uses, key=lambda use: use.size)
    folder = os.path.dirname(largest.path)
    is_folder = sum(os.path.dirname(use.path) == folder for use in uses) > 1 and Path(folder) != Path.cwd()
    return shown(folder if is_folder else largest.path)


def _began_ns(trace: Trace, latest: bool = False) -> int:
    """When the first step began, on the first rank to get there or on the last."""
    return (max if latest else min)(own.began.at_ns for own in trace.at(1).values())


def _launched_ns(resumed: Trace) -> int:
    """A file that is newer than this is the resumed run's own."""
    return min((use.at_ns for use in resumed.read), default=0)


def _step_of_weights(first: Trace, resumed: Trace, latest: int) -> int:
    """The last step up to `latest` whose weights the resumed run starts from. If there is none, `latest`."""
    states = [state for rank in resumed.ranks.values() for state in rank.all(State)]
    moving = {
        shard.key.name
        for own in first.at(latest).values()
        for shard in own.gradients
        if shard.tensor and shard.tensor.largest
    }
    shards = [
        shard
        for state in states
        for shard in state.weights
        if shard.tensor and shard.tensor.nbytes and shard.key.name in moving
    ]
    telling = sorted(shards, key=lambda shard: shard.tensor.nbytes if shard.tensor else 0)[:_TELLING_TENSORS]
    errors = {}
    for step in range(latest, 0, -1):
        weights = Tensors(shard for rank in first.ranks.values() for shard in rank.weights_after(step))
        sums = [shard_stats(shard, weights).sums for shard in telling]
        if all(each.error_squares and each.error_squares[0] <= FULL.floor**2 * each.expected_squares for each in sums):
            errors[step] = sum(each.error_squares[0] for each in sums)
    return min(errors, key=errors.__getitem__, default=latest)
