"""Turn what a run's ranks fetched and drew into the streams that another run replays."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from rankwise.audit.trace.events import Fetch, LoaderPass
from rankwise.audit.trace.lead import Portion, RecordedPass, Rows
from rankwise.audit.trace.trace import Rank, Trace, grouped


def training_passes(rank: Rank) -> dict[LoaderPass, list[Fetch]]:
    """The passes that fed training, with their batches."""
    return {info: fetches for info, fetches in all_passes(rank).items() if _trains(rank, info)}


def all_passes(rank: Rank) -> dict[LoaderPass, list[Fetch]]:
    return grouped((fetch.loader_pass, fetch) for fetch in rank.activity.fetches if fetch.rows)


def _trains(rank: Rank, info: LoaderPass) -> bool:
    """Where the model is called inside compiled code, any pass may have fed it."""
    return info.number in rank.training_passes if rank.training_passes else info.with_gradients


def rows_of_rank(rank: Rank) -> Rows:
    """What a rank fetched and drew, for the same rank in a rerun."""
    passes = []
    for info, fetches in all_passes(rank).items():
        stored = itertools.takewhile(lambda fetch: fetch.samples and fetch.samples.content is not None, fetches)
        portions = [Portion(fetch.samples, fetch.rows) for fetch in stored if fetch.samples]
        passes.append(RecordedPass(info, portions if _trains(rank, info) else ()))
    draws = grouped((draw.site, Portion(draw.values, draw.rows)) for draw in rank.activity.draws)
    return Rows(passes, draws)


def rows_of_all_ranks(trace: Trace) -> Rows:
    """The ranks' streams interleaved, for a reference. A stream that several ranks share is given once."""
    each = [rows_of_rank(rank) for rank in trace.ranks.values()]
    # The n-th passes that the ranks began at one step are one pass.
    together: dict[tuple[int, bool, int], list[RecordedPass]] = {}
    for rows in each:
        seen: Counter[tuple[int, bool]] = Counter()
        for recorded in rows.passes:
            kind = recorded.info.after_step, bool(recorded.portions)
            together.setdefault((*kind, seen[kind]), []).append(recorded)
            seen[kind] += 1
    streams = [_distinct(recorded.portions for recorded in group) for group in together.values()]
    passes = [
        RecordedPass(group[0].info, _interleaved(own)) for group, own in zip(together.values(), streams, strict=True)
    ]

    data_parallel_ranks = max(map(len, streams), default=1)
    batch_rows = next((forward.rows.shape[0] for forward in trace.joined(1).training_forwards if forward.rows), None)
    draws = {}
    for site, by_rank in grouped(pair for rows in each for pair in rows.draws.items()).items():
        own = _distinct(by_rank)
        first = own[0][0]
        if len(own) == 1 and first.rows == batch_rows:
            own *= data_parallel_ranks  # With one seed, each rank gives its own rows the same noise.
        if len(own) == 1 or (first.content.shape and site.function != "randperm"):
            draws[site] = _interleaved(own)
    return Rows(passes, draws)


def _distinct(streams: Iterable[Sequence[Portion]]) -> list[Sequence[Portion]]:
    """One rank may have fetched further ahead than another."""
    found: list[Sequence[Portion]] = []
    for stream in streams:
        pairs = (zip(stream, other, strict=False) for other in found)
        if not any(all(own.content.checksum == other.content.checksum for own, other in each) for each in pairs):
            found.append(stream)
    return found


def _interleaved(streams: Sequence[Sequence[Portion]]) -> list[Portion]:
    return [portion for turn in itertools.zip_longest(*streams) for portion in turn if portion]


def parts_of(reference: Trace) -> tuple[int, ...]:
    """For each rank of a reference, which part of the global batch it takes. Ranks that fetch alike share one."""
    signatures = []
    for rank in reference.ranks.values():
        activity = rank.at(1).activity
        samples = tuple(fetch.samples and fetch.samples.checksum for fetch in activity.fetches)
        signatures.append(samples or tuple(draw.values.checksum for draw in activity.draws))
    distinct = list(dict.fromkeys(signatures))
    return tuple(distinct.index(signature) for signature in signatures)
