"""The rows that reached a run's model, and its epochs."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from rankwise.audit.data.replay import training_passes
from rankwise.audit.trace.events import Forward, Shuffle
from rankwise.audit.trace.trace import Step, Trace, grouped

_INT64 = 1 << 64


def batches(step: Step) -> list[Forward]:
    """The step's calls of the first model that gets rows. Any other model may be fed by that one."""
    forwards = [forward for forward in step.training_forwards if forward.rows]
    return [forward for forward in forwards if forward.module == forwards[0].module]


def batch_checksums(step: Step) -> tuple[str, ...]:
    return tuple(forward.rows.checksum for forward in batches(step) if forward.rows)


def first_arguments(step: Step) -> tuple[str, ...]:
    """A checksum of the first tensor in each of the step's batches. Ranks that share their rows have equal ones."""
    return tuple(next(iter(forward.arguments.values())).rows.checksum for forward in batches(step))


def distinct_batches(trace: Trace, step: int) -> dict[int, list[Forward]]:
    """The batches of each rank that has rows of its own. Of ranks that share theirs, the first stands for all."""
    by_rows: dict[tuple[str, ...], tuple[int, list[Forward]]] = {}
    for rank, own in trace.at(step).items():
        if forwards := batches(own):
            by_rows.setdefault(batch_checksums(own), (rank, forwards))
    return dict(by_rows.values())


def count_rows(trace: Trace, step: int) -> int:
    forwards = itertools.chain.from_iterable(distinct_batches(trace, step).values())
    return sum(forward.rows.shape[0] for forward in forwards if forward.rows)


def row_set(forwards: Iterable[Forward]) -> set[int]:
    return {row for forward in forwards if forward.rows for row in forward.rows.load().tolist()}


def index_set(forwards: Iterable[Forward]) -> set[int]:
    return {index for forward in forwards for index in forward.indices}


def sees_rows(trace: Trace) -> bool:
    return any(batches(own) for _, _, own in trace.every_step())


def global_batch(trace: Trace) -> int | None:
    """How many rows the loaders give in a usual step, over all ranks."""
    totals = []
    for step in trace.steps:
        streams = {}
        for number, rank in trace.ranks.items():
            fetches = [
                each for each in rank.at(step).activity.fetches if each.loader_pass.number in rank.training_passes
            ]
            signature = tuple(each.samples.checksum if each.samples else each.indices or number for each in fetches)
            streams[signature] = sum(fetch.rows for fetch in fetches)
        totals.append(sum(streams.values()))
    return statistics.median_high(filter(None, totals)) if any(totals) else None


def epoch_starts(trace: Trace) -> list[int]:
    """The steps after which a pass over the training data began, other than the first."""
    starts = {info.after_step for rank in trace.ranks.values() for info in training_passes(rank)}
    return sorted(step for step in starts if 0 < step < trace.last_step)


def order_is_random(trace: Trace) -> bool:
    """Whether a random state may decide which rows come, and not the epoch's number."""
    passes = [info for rank in trace.ranks.values() for info in training_passes(rank)]
    if passes:
        return any(info.shuffle is Shuffle.RANDOM or info.dataset_length is None for info in passes)
    return any(own.activity.draws or own.activity.other_draws for _, _, own in trace.every_step())


def is_end_of_epoch(trace: Trace, step: int) -> bool:
    return step in epoch_starts(trace) or (step == trace.last_step and has_exhausted_a_loader(trace))


def epoch_steps(trace: Trace) -> tuple[int, bool]:
    """The steps of the first epoch, and whether that is all of them. If not, the epoch is at least that long."""
    if starts := epoch_starts(trace):
        return starts[0], True
    if has_exhausted_a_loader(trace):
        return trace.last_step, True
    for rank in trace.ranks.values():
        for info in training_passes(rank):
            fetched = [sum(each.loader_pass == info for each in rank.at(step).activity.fetches) for step in trace.steps]
            if info.cuttable_batches and (usual := statistics.median_high(fetched)):
                return info.cuttable_batches // usual, True
    return trace.last_step, False


def epoch_slack(trace: Trace) -> int:
    """By how many steps equal epochs may differ: the last batch of a loader, or of each worker, may be dropped."""
    passes = [info for rank in trace.ranks.values() for info in training_passes(rank)]
    return max([1, *(info.workers for info in passes if info.dataset_length is None)])


def has_exhausted_a_loader(trace: Trace) -> bool:
    """Whether a loader that feeds the training has given its last batch."""
    for rank in trace.ranks.values():
        if any(not fetch.rows and fetch.loader_pass.number in rank.training_passes for fetch in rank.activity.fetches):
            return True
        if any(len(fetches) == info.cuttable_batches for info, fetches in training_passes(rank).items()):
            return True
    return False


@dataclass(frozen=True)
class ChangedArgument:
    """An argument of the model that is not the same in two runs."""

    argument: str
    # The subject's ranks that have rows which the reference lacks.
    ranks: list[int]
    # Whether the rows have other lengths, so that padding alone could be the difference.
    may_be_padding: bool
    # Whether it has a row for each row of the batch. Others, such as offsets, depend on how the batch is split.
    has_rows: bool


def differing_argument(subject: Trace, reference: Trace, step: int) -> ChangedArgument | None:
    """The first that surely differs, or else the first that may. Neither the rows' order counts, nor their split."""
    own, theirs = (distinct_batches(trace, step) for trace in (subject, reference))
    own_calls, their_calls = _by_argument(own.values()), _by_argument(theirs.values())
    differences = []
    for name in own_calls:
        if name not in their_calls:
            continue
        rows = {rank: _argument_rows(forwards, name) for rank, forwards in own.items()}
        expected = _argument_rows(their_calls[name], name)
        content = sum(each.arguments[name].content for each in own_calls[name]) % _INT64
        expected_content = sum(each.arguments[name].content for each in their_calls[name]) % _INT64
        if set().union(*rows.values()) != expected and not (content and content == expected_content):
            forwards = own_calls[name] + their_calls[name]
            widths = {each.arguments[name].width for each in forwards}
            has_rows = all(each.rows and each.rows.shape == each.arguments[name].rows.shape for each in forwards)
            ranks = [rank for rank in rows if not rows[rank] <= expected] or list(rows)
            differences.append(ChangedArgument(name, ranks, len(widths) > 1, has_rows))
    return min(differences, key=lambda each: (not each.has_rows, each.may_be_padding), default=None)


def _by_argument(ranks: Iterable[list[Forward]]) -> dict[str, list[Forward]]:
    return grouped((name, forward) for forwards in ranks for forward in forwards for name in forward.arguments)


def _argument_rows(forwards: Iterable[Forward], name: str) -> set[int]:
    return {row for each in forwards if name in each.arguments for row in each.arguments[name].rows.load().tolist()}
