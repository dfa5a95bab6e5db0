"""Before a difference is called a fault: is there evidence that the two runs trained on other data?"""

from rankwise.audit.causes import Obstacle, Statement, say
from rankwise.audit.compare.pair import Pair
from rankwise.audit.data import rows
from rankwise.audit.data.replay import rows_of_all_ranks, training_passes
from rankwise.audit.trace.events import TORCH, Site
from rankwise.audit.trace.trace import Trace

# These lie in how an epoch ends, so the steps before them stand.
ABOUT_THE_END = (Obstacle.OTHER_LAST_BATCH, Obstacle.OTHER_EPOCH_ENDS)


def doubt_about(pair: Pair, step: int, is_only_scaled: bool) -> Statement | None:
    """Evidence that other data made this step's gradients differ. Random numbers cannot scale them all alike."""
    if pair.is_same_command:
        what = _unseeded(pair, step)
        return say(Obstacle.UNSEEDED, what=what, step=step) if what else None
    subject, reference = pair.subject, pair.reference
    if not (differing := rows.differing_argument(subject, reference, step)):
        return None if is_only_scaled else _unreplayed_randomness(pair, step, f"the runs differ in step {step}")
    own_rows, their_rows = (rows.count_rows(trace, step) for trace in (subject, reference))
    if own_rows != their_rows:
        own, theirs = rows.global_batch(subject) or own_rows, rows.global_batch(reference) or their_rows
        if own != theirs:
            return say(Obstacle.OTHER_BATCH, rows=own, expected=theirs)
        if rows.is_end_of_epoch(subject, step) or rows.is_end_of_epoch(reference, step):
            return say(Obstacle.OTHER_LAST_BATCH, rows=own_rows, expected=their_rows)
    own_starts, their_starts = ([n for n in rows.epoch_starts(trace) if n < step] for trace in (subject, reference))
    if own_starts != their_starts:
        return say(Obstacle.OTHER_EPOCH_ENDS)
    difference = f"the model's {differing.argument} differs between the commands in step {step}"
    unreplayed = _unreplayed_samples(pair, step)
    return _unreplayed_randomness(pair, step, difference) or (unreplayed and say(unreplayed, difference=difference))


def _unseeded(pair: Pair, step: int) -> str | None:
    """What differs between two runs of one command."""
    for rank, own in pair.subject.at(step).items():
        theirs = pair.reference.ranks[rank].at(step)
        # A later call may be fed by an earlier one, whose rounding differs.
        first_calls = [rows.batches(each)[:1] for each in (own, theirs)]
        for forward, other in zip(*first_calls, strict=False):
            for name, argument in forward.arguments.items():
                if name in other.arguments and argument.rows.checksum != other.arguments[name].rows.checksum:
                    return f"the model's {name}"
        watched = _watched_step(pair, step)
        states = pair.subject.ranks[rank].at(watched).activity.other_draws
        other_states = pair.reference.ranks[rank].at(watched).activity.other_draws
        for library, state in states.items():
            if library != TORCH and other_states.get(library, state) != state:
                return f"what {library} draws"
        for fetch, other_fetch in zip(own.activity.fetches, theirs.activity.fetches, strict=False):
            if fetch.rows and not fetch.samples and fetch.indices != other_fetch.indices:
                return "the order of samples that cannot be stored for replay"
    return None


def _unreplayed_samples(pair: Pair, step: int) -> Obstacle | None:
    if not any(training_passes(rank) for rank in pair.subject.ranks.values()):
        return Obstacle.NO_SOURCE
    for trace in (pair.subject, pair.reference):
        for rank in trace.ranks.values():
            fetches = [fetch for number in (step - 1, step) for fetch in rank.at(number).activity.fetches]
            fetches = [fetch for fetch in fetches if fetch.rows and fetch.loader_pass.number in rank.training_passes]
            if any(not fetch.samples for fetch in fetches):
                return Obstacle.UNPICKLABLE
            if trace is pair.reference and not (training_passes(rank) and all(each.replayed for each in fetches)):
                return Obstacle.OTHER_LOADER
    return None


def _unreplayed_randomness(pair: Pair, step: int, difference: str) -> Statement | None:
    subject, reference = both = pair.subject, pair.reference
    if any(fetch.collate_drew for trace in both for fetch in trace.joined(step).activity.fetches):
        return say(Obstacle.COLLATE_DRAWS, difference=difference)
    watched = _watched_step(pair, step)
    drawn = [[own.activity.other_draws for own in trace.at(watched).values()] for trace in both]
    for library in sorted(set().union(*drawn[0], *drawn[1])):
        # A rank that draws nothing, as a pipeline's middle stage, is no evidence.
        own, theirs = ({each[library] for each in ranks if library in each} for ranks in drawn)
        if own != theirs and any(_is_regular(trace, watched, library) for trace in both):
            return say(Obstacle.LIBRARY_DRAWS, difference=difference, library=library)
    offered = rows_of_all_ranks(subject).draws
    rank = next(iter(reference.ranks.values()))
    assert reference.spec.as_reference
    parts = max(reference.spec.as_reference.parts, default=0) + 1
    for draw in rank.at(step).activity.draws:
        site = draw.site
        # Row by row, both take as many rows for each step, though either may have drawn one step ahead.
        taken = parts * sum(each.rows for each in rank.activity.draws if each.site == site) / reference.last_step
        given = sum(portion.rows for portion in offered.get(draw.replayed_from or site, ())) / subject.last_step
        is_even = abs(given - taken) <= max(given, taken) / min(trace.last_step for trace in both)
        if _is_regular(reference, step, site) and not (draw.replayed_from and is_even):
            return say(Obstacle.UNEVEN_DRAWS, difference=difference, function=site.function, line=site.line)
    return None


def _watched_step(pair: Pair, step: int) -> int:
    """The first step's numbers may have been drawn before anything was watched, so the second stands for it."""
    return min(max(step, 2), pair.subject.last_step, pair.reference.last_step)


def _is_regular(trace: Trace, step: int, source: str | Site) -> bool:
    """Whether it draws in a neighbouring step too. What draws once is a seeding, a shuffle or an evaluation."""
    neighbours = [number for number in (step - 1, step + 1) if 1 < number <= trace.last_step] or [step]
    activities = [trace.joined(number).activity for number in neighbours]
    return any(source in each.other_draws or any(draw.site == source for draw in each.draws) for each in activities)
