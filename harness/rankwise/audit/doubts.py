"""Before a difference is called a fault: did the two runs really train on the same data?"""

from dataclasses import dataclass

from rankwise.audit import rows
from rankwise.audit.pair import Pair
from rankwise.audit.replay import rows_of_all_ranks, training_passes
from rankwise.audit.trace.events import TORCH, Site
from rankwise.audit.trace.trace import Trace

# A reference that takes this many times fewer rows than were drawn is not just a batch behind.
_UNEVEN = 1.45


@dataclass(frozen=True)
class Doubt:
    """Why a step shows nothing."""

    reason: str
    # Whether it lies in how an epoch ends, so that the steps before it stand.
    is_about_the_end: bool = False


def doubt_about(pair: Pair, step: int, is_only_scaled: bool) -> Doubt | None:
    """For a step whose gradients differ. If they are all scaled alike, other random numbers do not explain that."""
    if pair.is_same_command:
        return _between_reruns(pair, step)
    subject, reference = pair.subject, pair.reference
    differing = rows.differing_argument(subject, reference, step)
    own_rows, their_rows = (rows.count_rows(trace, step) for trace in (subject, reference))
    if differing and own_rows != their_rows:
        own, theirs = rows.global_batch(subject) or own_rows, rows.global_batch(reference) or their_rows
        if own != theirs:
            return Doubt(f"the global batch has {own} rows, and {theirs} in the reference; give both the same")
        if rows.is_end_of_epoch(subject, step) or rows.is_end_of_epoch(reference, step):
            return Doubt(f"the epoch's last step has {own_rows} rows, and {their_rows} in the reference", True)
    own_starts, their_starts = ([n for n in rows.epoch_starts(trace) if n < step] for trace in (subject, reference))
    if differing and own_starts != their_starts:
        return Doubt("the two commands end their epochs at different steps", is_about_the_end=True)

    cause = _unreplayed_randomness(pair, step)
    if not differing:
        return Doubt(f"the runs differ in step {step}, but {cause}") if cause and not is_only_scaled else None
    cause = cause or _unreplayed_samples(pair, step)
    what = f"the model's {differing.argument} differs between the commands in step {step}"
    return Doubt(f"{what}: {cause}") if cause else None


def _between_reruns(pair: Pair, step: int) -> Doubt | None:
    advice = "the script must draw the same data each time; give it a seed"
    for rank, own in pair.subject.at(step).items():
        theirs = pair.reference.ranks[rank].at(step)
        # A later call may be fed by an earlier one, whose rounding differs.
        first_calls = [rows.batches(each)[:1] for each in (own, theirs)]
        for forward, other in zip(*first_calls, strict=False):
            for name, argument in forward.arguments.items():
                if name in other.arguments and argument.rows.checksum != other.arguments[name].rows.checksum:
                    return Doubt(f"the model's {name} differs between two runs in step {step}: {advice}")
        watched = _watched_step(pair, step)
        states, other_states = (
            each.ranks[rank].at(watched).activity.other_draws for each in (pair.subject, pair.reference)
        )
        for library, state in states.items():
            if library != TORCH and other_states.get(library, state) != state:
                return Doubt(f"{library} draws other numbers in each run: {advice}")
        for fetch, other_fetch in zip(own.activity.fetches, theirs.activity.fetches, strict=False):
            if fetch.rows and not fetch.samples and fetch.indices != other_fetch.indices:
                return Doubt(f"the loader's samples cannot be stored for replay, so {advice}")
    return None


def _unreplayed_samples(pair: Pair, step: int) -> str | None:
    if not any(training_passes(rank) for rank in pair.subject.ranks.values()):
        return "it comes from no data loader, and from no draw of torch's that could be replayed"
    for trace in (pair.subject, pair.reference):
        for rank in trace.ranks.values():
            fetches = [fetch for number in (step - 1, step) for fetch in rank.at(number).activity.fetches]
            fetches = [fetch for fetch in fetches if fetch.rows and fetch.loader_pass.number in rank.training_passes]
            if any(not fetch.samples for fetch in fetches):
                return "the loader's samples cannot be pickled, so they were not replayed"
            if trace is pair.reference and not (training_passes(rank) and all(each.replayed for each in fetches)):
                return "the reference's loader could not be given the command's samples"
    return None


def _unreplayed_randomness(pair: Pair, step: int) -> str | None:
    both = (pair.subject, pair.reference)
    activities = [own.activity for trace in both for own in trace.at(step).values()]
    if any(fetch.collate_drew for activity in activities for fetch in activity.fetches):
        return "the collate function draws random numbers, which replay does not reach"
    watched = _watched_step(pair, step)
    others = [own.activity.other_draws for trace in both for own in trace.at(watched).values()]
    for library in sorted(set().union(*others)):
        states = {each.get(library) for each in others}
        if len(states) > 1 and any(_is_regular(trace, watched, library) for trace in both):
            return f"{library} draws numbers on each rank in a way that replay does not reach"
    offered = rows_of_all_ranks(pair.subject).draws
    rank = next(iter(pair.reference.ranks.values()))
    parts = max(pair.reference.spec.parts, default=0) + 1
    for draw in rank.at(step).activity.draws:
        site = draw.site
        if not _is_regular(pair.reference, step, site):
            continue
        taken = parts * sum(each.rows for each in rank.activity.draws if each.site == site)
        drawn = sum(portion.rows for portion in offered.get(draw.replayed_from or site, ()))
        if not draw.replayed_from or drawn > _UNEVEN * taken or taken > _UNEVEN * drawn:
            return f"the draws of {site.function} at {site.line} do not come row by row, as sampled generations do not"
    return None


def _watched_step(pair: Pair, step: int) -> int:
    """The first step's numbers may have been drawn before anything was watched, so the second stands for it."""
    return min(max(step, 2), pair.subject.last_step, pair.reference.last_step)


def _is_regular(trace: Trace, step: int, source: str | Site) -> bool:
    """Whether it draws in a neighbouring step too. What draws once is a seeding, a shuffle or an evaluation."""
    neighbours = [number for number in (step - 1, step + 1) if 1 < number <= trace.last_step] or [step]
    activities = [own.activity for number in neighbours for own in trace.at(number).values()]
    return any(source in each.other_draws or any(draw.site == source for draw in each.draws) for each in activities)
