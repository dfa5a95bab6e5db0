"""Confirmation: decide whether a suspect tensor shows a fault, or an accident of rounding.

One ReLU input that changes sign is such an accident. It goes away when the numbers are nudged, and a fault stays.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from rankwise.judge.compare import Comparison
from rankwise.judge.rule import Level
from rankwise.judge.shard import Key

# A suspect is wrong if it disagrees in 6 rounds before it agrees in 3. Accidents are common enough in a large model
# that one may strike the same tensor twice, and a nudge may happen to hide a fault.
DISAGREEMENTS_TO_CONFIRM = 6
AGREEMENTS_TO_CLEAR = 3
MAX_ROUNDS = DISAGREEMENTS_TO_CONFIRM + AGREEMENTS_TO_CLEAR - 1
# One element that flips among N gives an error of about 1/√N, with a chance of about N × 1e-6. So an accident of this
# size comes in one call of a hundred at most. It must also be far beyond the noise.
_LARGE_ERROR, _LARGE_RATIO = 0.01, 100

# Runs both sides again with the numbers `nudged` for the given round, and compares them. Round 0 has the original
# numbers. It too must really run again, since it looks for a fault that comes and goes.
Repeat = Callable[[int], Comparison]


def large_suspects(comparison: Comparison) -> set[Key]:
    """The suspects whose error is too large for accidents to be common."""
    measures = ((key, each.measure) for key, each in comparison.items() if each.measure.level == Level.SUSPECT)
    return {key for key, each in measures if (each.error or 0) >= _LARGE_ERROR and each.ratio >= _LARGE_RATIO}


def confirm(comparison: Comparison, repeat: Repeat, recurring: Collection[Key] = ()) -> Comparison:
    """The comparison with no suspect left: every tensor agrees, or is wrong.

    `recurring` are the `large_suspects` of the call before. A nudge hides a fault at a threshold, but chance does not
    bring such an error twice in a row.
    """
    suspects = {key for key, judgement in comparison.items() if judgement.measure.level == Level.SUSPECT}
    if not suspects:
        return comparison
    has_failed_anyway = any(judgement.measure.level == Level.WRONG for judgement in comparison.values())
    has_recurred = not large_suspects(comparison).isdisjoint(recurring)
    wrong = suspects if has_failed_anyway or has_recurred else _wrong_among(suspects, repeat)
    confirmed = dict(comparison)
    for key in suspects:
        measure = comparison[key].measure
        if key in wrong:
            measure = replace(measure, level=Level.WRONG)
        else:
            # It is listed as noisy, but its figures must not stand as the worst of a pass.
            measure = replace(measure, level=Level.AGREES, error=None, noisy=True)
        confirmed[key] = replace(comparison[key], measure=measure)
    return confirmed


def _wrong_among(suspects: set[Key], repeat: Repeat) -> set[Key]:
    disagreements: Counter[Key] = Counter()
    for rounds in range(1, MAX_ROUNDS + 1):
        again = repeat(rounds)
        disagreements.update(key for key in suspects if key not in again or not again[key].agrees)
        not_cleared = {key for key in suspects if rounds - disagreements[key] < AGREEMENTS_TO_CLEAR}
        if max(disagreements.values(), default=0) >= DISAGREEMENTS_TO_CONFIRM:
            return not_cleared
        if not not_cleared:
            break
    # Rounding repeats itself on the same numbers. So what agrees now was a fault that comes and goes.
    again = repeat(0)
    return {key for key in suspects if key in again and again[key].agrees}
