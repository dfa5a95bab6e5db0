"""`resume-data`: after a resume, the rows go on as if nothing had happened."""

from collections.abc import Callable, Iterable, Iterator

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Obstacle, say
from rankwise.audit.data import rows
from rankwise.audit.data.overlap import is_unlikely
from rankwise.audit.results import Caution, Passed, Problem, Result, cannot_tell, count
from rankwise.audit.resume.resumption import Resumption, resumptions
from rankwise.audit.runner import Runner
from rankwise.audit.trace.events import Forward
from rankwise.audit.trace.trace import Trace

Identify = Callable[[Iterable[Forward]], set[int]]


def check(runner: Runner) -> Iterator[Result]:
    for resume in resumptions(runner):
        yield from _rows_after(runner.first, resume)


def _rows_after(first: Trace, resume: Resumption) -> Iterator[Result]:
    steps = resume.steps(first)
    if not steps or not rows.sees_rows(first):
        yield cannot_tell(Obstacle.NO_ROWS_AFTER_RESUME)
        return

    def agree(identify: Identify) -> bool:
        pairs = ((_rows(resume.resumed, [own], identify), _rows(first, [theirs], identify)) for own, theirs in steps)
        return all(own and own == theirs for own, theirs in pairs)

    # Augmentation changes a row with the random state, but not its index.
    if agree(rows.row_set) or agree(rows.index_set):
        yield Passed(f"{count(len(steps), 'step')} after the resume get the rows that they would have got")
        return

    starts = rows.epoch_starts(first)
    epoch_start = max((start for start in starts if start <= resume.step), default=0)
    epoch_end = min((start for start in starts if start > resume.step), default=first.last_step)
    may_be_the_cut = resume.follows_a_cut_epoch(first)
    in_epoch = [(own, theirs) for own, theirs in steps if theirs <= epoch_end]
    for identify in (rows.row_set, rows.index_set):
        seen = _rows(first, range(epoch_start + 1, resume.step + 1), identify)
        again = len(seen & _rows(resume.resumed, [own for own, _ in in_epoch], identify))
        anyway = len(seen & _rows(first, [theirs for _, theirs in in_epoch], identify))
        # With a healthy resume, a repeated row is as likely to be in the one run as in the other.
        is_all = again == len(seen) > 1 and not anyway
        if is_all or (again and is_unlikely(again, again + anyway, 1 / 2, limits.SIGNIFICANCE_OF_ONE_TEST)):
            what = say(Cause.ROWS_AGAIN, file=resume.file, rows=again)
            yield Problem(what, resume.step + 1, may_be_the_cut=may_be_the_cut)
            return
    own_rows, their_rows = rows.count_rows(resume.resumed, 1), rows.count_rows(first, resume.step + 1)
    if len(resume.resumed.ranks) != len(first.ranks) and own_rows != their_rows:
        yield cannot_tell(Obstacle.OTHER_BATCH_AFTER_RESUME, rows=own_rows, expected=their_rows)
    elif rows.order_is_random(first):
        yield Caution(f"the resume from {resume.file} loses the random state, so the rows come in another order")
        yield Passed("no rows of the epoch come again after the resume")
    elif may_be_the_cut and resume.step in starts:
        yield cannot_tell(Obstacle.EPOCH_FROM_LENGTH, file=resume.file)
    else:
        yield Problem(say(Cause.OTHER_ROWS, file=resume.file), resume.step + 1, may_be_the_cut=may_be_the_cut)


def _rows(trace: Trace, steps: Iterable[int], identify: Identify) -> set[int]:
    """The rows of those steps on all ranks together, since the resumed run may have other ranks."""
    return identify(forward for step in steps for own in trace.at(step).values() for forward in rows.batches(own))
