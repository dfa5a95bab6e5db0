"""`data`: data-parallel ranks get different rows, a TP group gets what its plan says, and epochs have new orders."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Lack, Obstacle, say
from rankwise.audit.compare.ownership import data_flow
from rankwise.audit.data import rows
from rankwise.audit.data.overlap import Overlap, are_the_same
from rankwise.audit.data.replay import all_passes, training_passes
from rankwise.audit.results import Caution, Inconclusive, Passed, Problem, Result, cannot_tell, count, lacks
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Feature
from rankwise.audit.trace.events import DeclaredInput, Fetch, Forward, LoaderPass, Ranks, Shuffle
from rankwise.audit.trace.trace import Rank, Trace, grouped
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.mesh import name_ranks


def check(runner: Runner) -> Iterator[Result]:
    # No hook runs inside compiled code. With compile off, each rank gets the very rows that it had.
    trace = runner.first if rows.sees_rows(runner.first) else runner.without(Feature.COMPILE)
    if not rows.sees_rows(trace) and len(trace.ranks) > 1:
        yield cannot_tell(Obstacle.NO_ROWS)
    yield from _evaluated_twice(trace)
    groups = [group for group in trace.features.tensor_groups if not _splits_the_batch(trace, group)]
    stages = _data_parallel_ranks(trace, groups)
    yield from filter(None, (_plan_is_broken(trace), _repeated_order(trace)))
    if _shared_rows(trace, stages):
        # Equal rows are no fault where ranks exchange activations, as in tensor or context parallelism by hand.
        exchanging = [group for group in runner.once(data_flow).groups if not _splits_the_batch(trace, group)]
        stages = _data_parallel_ranks(trace, [*groups, *exchanging])
        yield from filter(None, [_shared_rows(trace, stages)])
    yield from _equal_masks(trace, stages)
    looked_at = [f"{count(len(ranks), 'rank')} get rows of their own" for ranks in stages[:1]]
    if _replicated_inputs(trace):
        looked_at.append("each TP group gets one batch")
    if any(_shuffled_epochs(trace, rank) for rank in trace.ranks.values()):
        looked_at.append("a shuffled epoch has a new order")
    yield Passed("; ".join(looked_at)) if looked_at else lacks(Lack.NO_DATA_PARALLELISM)


def _layouts(trace: Trace, group: Ranks) -> list[DeclaredInput]:
    ranks = (trace.ranks[rank] for rank in group if rank in trace.ranks)
    return [layout for rank in ranks for layout in rank.features.layouts if layout.ranks == group]


def _splits_the_batch(trace: Trace, group: Ranks) -> bool:
    return any(layout.is_split_batch for layout in _layouts(trace, group))


def _replicated_inputs(trace: Trace) -> list[Ranks]:
    """The groups whose plan takes their ranks' inputs for equal."""
    groups = []
    for group in sorted(trace.features.tensor_groups):
        layouts = _layouts(trace, group)
        # The model may have gathered the ranks' rows by then.
        enters_equal = len({layout.checksum for layout in layouts}) == 1 and layouts[0].checksum is not None
        if layouts and layouts[0].is_replicated and not (enters_equal and _inputs_differ(trace, group, 1)):
            groups.append(group)
    return groups


def _inputs_differ(trace: Trace, group: Ranks, step: int) -> bool:
    return len({rows.first_arguments(trace.ranks[rank].at(step)) for rank in group if rank in trace.ranks}) > 1


def _plan_is_broken(trace: Trace) -> Problem | None:
    for step, group in itertools.product(trace.steps, _replicated_inputs(trace)):
        if _inputs_differ(trace, group, step):
            finding = Finding(TensorKind.INPUT, "", group, Reason.RANKS_DIFFER)
            return Problem(say(Cause.GROUP_GETS_OTHER_ROWS), step, [finding])
    return None


def _data_parallel_ranks(trace: Trace, sharing: Iterable[Ranks]) -> list[list[int]]:
    """For each pipeline stage that gets rows: one rank of each group that may share its rows, if there are several."""
    standing_for = {rank: rank for rank in trace.ranks}
    for group in sharing:
        merged = {standing_for[rank] for rank in group if rank in standing_for}
        standing_for = {rank: min(merged) if own in merged else own for rank, own in standing_for.items()}
    stages: dict[str, dict[int, int]] = {}
    for number, rank in trace.ranks.items():
        if rows.batches(rank.at(1)):
            # Experts give ranks other names, so a stage is known by its first parameter.
            first = next((shard.key.name for shard in rank.started.weights), "")
            stages.setdefault(first, {}).setdefault(standing_for[number], number)
    return [list(ranks.values()) for ranks in stages.values() if len(ranks) > 1]


def _fingerprints(forwards: Iterable[Forward]) -> torch.Tensor:
    """A row of zeros is padding, or a pipeline's probe for shapes."""
    loaded = [forward.rows.load() for forward in forwards if forward.rows]
    joined = torch.cat(loaded) if loaded else torch.zeros(0, dtype=torch.int64)
    return joined[joined != 0]


def _shared_rows(trace: Trace, stages: Sequence[Sequence[int]]) -> Problem | Inconclusive | None:
    """Whether ranks share rows in all of the models. They may share a generator's noise and have their own data."""
    for ranks in stages:
        problems = [_shared_rows_of(trace, ranks, module) for module in _modules_with_rows(trace.ranks[ranks[0]])]
        if problems and all(problems):
            return problems[0]
    return None


def _modules_with_rows(rank: Rank) -> list[str]:
    """The modules that get data. One with few different rows, such as an embedding of positions, is left out."""
    forwards = grouped((each.module, each) for each in rank.activity.forwards if each.with_gradients and each.rows)
    distinct = {module: len(_fingerprints(own).unique()) for module, own in forwards.items()}
    return [module for module in distinct if 2 * distinct[module] >= max(distinct.values())]


def _shared_rows_of(trace: Trace, ranks: Sequence[int], module: str) -> Problem | Inconclusive | None:
    def forwards(rank: int, step: int) -> list[Forward]:
        return [forward for forward in trace.ranks[rank].at(step).training_forwards if forward.module == module]

    by_step = {rank: [_fingerprints(forwards(rank, step)) for step in trace.steps] for rank in ranks}
    for pair in itertools.combinations(ranks, 2):
        if are_the_same(*(by_step[rank] for rank in pair)):
            # The ranks may each take their part of one batch inside the model, or have other labels.
            if _losses_differ(trace, pair):
                return cannot_tell(Obstacle.SAME_ROWS_OTHER_LOSSES, ranks=name_ranks(pair))
            return Problem(say(Cause.SAME_ROWS), 1, ranks=pair)

    # A sampler pads an epoch's last step with rows that other ranks have had.
    starts = [0, *rows.epoch_starts(trace), trace.last_step]
    epochs = [slice(start, end - 1) for start, end in itertools.pairwise(starts) if end - 1 > start]
    overlap = sum((Overlap.of([torch.cat(by_step[rank][epoch]) for rank in ranks]) for epoch in epochs), Overlap())
    if not overlap.is_beyond_chance:
        return None
    return Problem(say(Cause.OVERLAPPING_ROWS, shared=overlap.shared_rows, rows=overlap.rows), ranks=ranks)


def _losses_differ(trace: Trace, ranks: Sequence[int]) -> bool:
    """Whether the first losses differ, though the weights are equal and nothing random explains it."""
    each = [trace.ranks[rank] for rank in ranks]
    starts = {
        tuple(own.tensor.checksum for own in rank.started.weights if own.tensor and own.is_whole) for rank in each
    }
    draws = {tuple(draw.values.checksum for draw in rank.at(1).activity.draws) for rank in each}
    is_random = trace.features.drew or len(draws) > 1
    return len({tuple(rank.at(1).activity.losses) for rank in each}) > 1 and len(starts) == 1 and not is_random


def _shuffled_epochs(trace: Trace, rank: Rank) -> list[tuple[int, list[object], list[object]]]:
    """For each pass that follows a whole, shuffled one over the same data: its first step, and both orders."""
    ended = {fetch.loader_pass for fetch in rank.activity.fetches if not fetch.rows}
    passes = training_passes(rank)
    latest: dict[int | None, LoaderPass] = {}
    pairs = []
    for later in passes:
        earlier = latest.get(later.dataset_length)
        latest[later.dataset_length] = later
        if not earlier or earlier.shuffle is Shuffle.NONE:
            continue
        if not earlier.after_step < later.after_step < trace.last_step:
            continue
        is_whole = earlier in ended or len(passes[earlier]) == earlier.cuttable_batches
        seen = min(sum(fetch.rows for fetch in passes[each]) for each in (earlier, later))
        if is_whole and seen * len(trace.ranks) >= limits.ROWS_FOR_AN_ORDER:
            pairs.append((later.after_step + 1, _order(passes[earlier]), _order(passes[later])))
    return pairs


def _order(fetches: Iterable[Fetch]) -> list[object]:
    """The order of the batches: the sampler's indices if there are any, since augmentation changes the rows."""
    return [fetch.indices or (fetch.samples.checksum if fetch.samples else object()) for fetch in fetches]


def _repeated_order(trace: Trace) -> Problem | None:
    by_step: dict[int, list[bool]] = {}
    for rank in trace.ranks.values():
        for step, before, after in _shuffled_epochs(trace, rank):
            by_step.setdefault(step, []).append(all(own == other for own, other in zip(before, after, strict=False)))
    first = next((step for step, repeats in by_step.items() if all(repeats)), None)
    return Problem(say(Cause.ORDER_REPEATS), first, ranks=list(trace.ranks)) if first else None


def _equal_masks(trace: Trace, stages: Sequence[Sequence[int]]) -> Iterator[Caution]:
    for ranks in stages:
        forwards = [trace.ranks[rank].at(1).training_forwards for rank in ranks]
        # On a GPU, the last of the states is the one that counts.
        states = [next((each.random_state[-1] for each in own if each.random_state), None) for own in forwards]
        if all(states) and len(set(states)) < len(ranks):
            yield Caution(
                "data-parallel ranks draw the same dropout masks; seed each by its rank once the model is built"
            )
            return


def _evaluated_twice(trace: Trace) -> Iterator[Caution]:
    """A DistributedSampler pads the validation set, so that every rank has as many rows."""
    streams: dict[tuple[int, int | None], set[tuple[int, ...]]] = {}
    for rank in trace.ranks.values():
        trains = training_passes(rank)
        for info, fetches in all_passes(rank).items():
            if info not in trains and info.after_step:
                indices = tuple(index for fetch in fetches for index in fetch.indices)
                streams.setdefault((info.after_step, info.dataset_length), set()).add(indices)
    for own in streams.values():
        holders = Counter(index for indices in own for index in set(indices))
        # Ranks that each evaluate every row mean to.
        if 0 < (twice := sum(number > 1 for number in holders.values())) < len(holders):
            yield Caution(f"{count(twice, 'validation row')} went to two ranks, and may count twice in a metric")
            return
