"""Stop the script once it has saved, and start it again on those files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.audit.causes import Cause, Lack, Obstacle, say
from rankwise.audit.compare.pair import shard_stats
from rankwise.audit.data import rows
from rankwise.audit.data.epochs import is_cut
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.recording import NoSteps
from rankwise.audit.results import CannotCheck, NotApplicable, Problem, cannot_tell, lacks
from rankwise.audit.resume.saves import (
    files_of_saves,
    is_large_enough,
    moving_weights,
    name_of,
    saves_of,
    steps_to_resume_from,
)
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Resume, Save
from rankwise.audit.trace.events import State
from rankwise.audit.trace.store import Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.rule import FULL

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
        """Whether a shortened epoch came before. That misleads a script that counts epochs by the data's length."""
        return is_cut(first) and any(start <= self.step for start in rows.epoch_starts(first))

    def steps(self, first: Trace) -> list[tuple[int, int]]:
        """Each resumed step and the first run's that it stands for, until a scaler skips one."""
        pairs = []
        for own in range(1, min(self.resumed.last_step, first.last_step - self.step) + 1):
            if self.resumed.overflowed(own) or first.overflowed(self.step + own):
                break
            pairs.append((own, self.step + own))
        return pairs


def resumptions(runner: Runner) -> Iterator[Resumption]:
    """One for each kind of save. It raises `CannotCheck` if there is none, and `Unloadable`."""
    steps = steps_to_resume_from(runner.first)
    if not steps:
        raise _no_resume(runner, lacks(Lack.NO_SAVE, step=runner.first.last_step))
    for step in steps:
        outcome = runner.once(_resumed_after, step)
        if isinstance(outcome, Resumption):
            yield outcome
        elif isinstance(outcome, Exception):
            raise outcome
        elif outcome and step == steps[0]:
            raise _no_resume(runner, outcome)
        elif outcome:
            why = str(outcome.why).partition(";")[0]
            raise CannotCheck(cannot_tell(Obstacle.SECOND_SAVE, True, step=step, why=why))


@dataclass
class Unloadable(CannotCheck):
    """The script fails on its own save."""

    problem: Problem


def _no_resume(runner: Runner, lack: NotApplicable) -> CannotCheck:
    if runner.options.resume_with is None:
        return CannotCheck(lack)
    why = str(lack.why).partition(";")[0]
    return CannotCheck(cannot_tell(Obstacle.NO_RESUME, lack.why.cause is Lack.NO_RESTART, why=why))


def _resumed_after(runner: Runner, step: int) -> Resumption | NotApplicable | CannotCheck | None:
    """Stop the script after `step` and resume it. None if it goes back to the save that was tried before."""
    first = runner.first
    saved = name_of(saves_of(first)[step])
    runner.keep_only()
    stopped = _stopped_after(runner, step)
    of_saves, beside = files_of_saves(first, stopped)
    command = runner.options.resume_with or first.spec.command
    spec = Resume(command=command, name="resumed", steps=first.last_step - step, cut=first.spec.cut, save=stopped.id)
    ending: Trace | ScriptFailed | NoSteps
    try:
        ending = runner.run(spec)
    except (ScriptFailed, NoSteps) as failure:
        ending = failure
    # A file that is newer than the resumed run's first read is its own.
    launched = min((use.at_ns for use in ending.read), default=0)
    began = min(own.began.at_ns for own in stopped.at(1).values())
    trains = max(own.began.at_ns for own in ending.at(1).values()) if isinstance(ending, Trace) else math.inf
    by_path = {use.path: use for use in ending.read if began <= use.modified_ns <= launched and use.at_ns < trains}
    read = list(by_path.values())
    checkpoint = [use for use in read if use.real in of_saves]

    if not isinstance(ending, Trace):
        error = ending.message.splitlines()[0]
        # A format that hides the weights' bytes is known only by its size.
        if not (any(use.real in beside for use in read) if beside else is_large_enough(read, first)):
            return lacks(Lack.NO_RESTART, file=saved, error=error)
        if not checkpoint or isinstance(ending, NoSteps) or ending.is_out_of_memory:
            return CannotCheck(cannot_tell(Obstacle.DID_NOT_GO_ON, True, file=name_of(read), error=error))
        # It may look for its place in an epoch that is not as long as it thinks.
        may_be_the_cut = ending.had_started or "StopIteration" in error
        what = say(Cause.RESUME_FAILS, file=name_of(checkpoint), error=error)
        problem = Problem(what, step + 1, may_be_the_cut=may_be_the_cut)
        return Unloadable(cannot_tell(Obstacle.NO_RUN, error=what), problem)
    is_dummy = not any(shard.tensor and shard.tensor.largest for shard in ending.joined(1).gradients)
    if not checkpoint and is_dummy and any(use.real in of_saves for use in ending.read):
        return CannotCheck(cannot_tell(Obstacle.LOADED_LATE, file=saved))
    if not is_large_enough(read, first):
        return lacks(Lack.SAVE_NOT_READ, file=saved)
    # A save in the background is seen later than it was made.
    loaded = _step_of_weights(first, ending, step)
    if not checkpoint and (loaded == 0 or (loaded is None and first.features.seed != ending.features.seed)):
        return lacks(Lack.ONLY_A_CACHE, file=name_of(read))
    if loaded and loaded <= steps_to_resume_from(first)[0] < step:
        return None
    if loaded and loaded != step:
        runner.keep_only(ending)
        stopped = _stopped_after(runner, loaded)
    return Resumption(loaded or step, name_of(read), stopped, ending)


def _stopped_after(runner: Runner, step: int) -> Trace:
    return runner.rerun(runner.first, Save, "stopped after a save", steps=step + 1)


def _step_of_weights(first: Trace, resumed: Trace, latest: int) -> int | None:
    """The last step up to `latest` whose weights the resumed run starts from. It is 0 for a fresh start."""
    shards = [shard for rank in resumed.ranks.values() for state in rank.all(State) for shard in state.weights]
    telling = moving_weights(first, latest, shards)[:_TELLING_TENSORS]
    errors = {}
    for step in range(latest, -1, -1):
        weights = Tensors(first.weights_after(step))
        sums = [shard_stats(shard, weights).sums for shard in telling]
        if all(each.error_squares and each.error_squares[0] <= FULL.floor**2 * each.expected_squares for each in sums):
            errors[step] = sum(each.error_squares[0] for each in sums)
    return min(errors, key=errors.__getitem__, default=None)
