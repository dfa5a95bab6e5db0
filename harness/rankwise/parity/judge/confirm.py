"""Settle the suspects of a turn: an accident of rounding, such as a ReLU input that changes sign, or a fault?"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from rankwise.parity.judge.compare import Comparison
from rankwise.parity.judge.piece import Key
from rankwise.parity.judge.rule import Level

# A suspect tensor is at fault if it is suspect again in 6 of 8 rounds.
TO_CONVICT, TO_ACQUIT = 6, 3

# Plays the turn again, on numbers that are nudged in another way for each round. Round 0 has the original numbers.
Replay = Callable[[int], Comparison]


def settle(comparison: Comparison, replay: Replay) -> Comparison:
    """The comparison with every key either agreeing or wrong."""
    suspects = {key for key, judged in comparison.items() if judged.measure.level == Level.SUSPECT}
    if not suspects:
        return comparison
    is_already_wrong = any(judged.measure.level == Level.WRONG for judged in comparison.values())
    guilty = suspects if is_already_wrong else _confirm(suspects, replay)
    settled = dict(comparison)
    for key in suspects:
        measure = comparison[key].measure
        if key in guilty:
            measure = replace(measure, level=Level.WRONG)
        else:  # It is listed, but its figures must not stand as the check's worst.
            measure = replace(measure, level=Level.AGREES, error=None, noisy=True)
        settled[key] = replace(comparison[key], measure=measure)
    return settled


def _confirm(suspects: set[Key], replay: Replay) -> set[Key]:
    flagged: Counter[Key] = Counter()
    for number in range(1, TO_CONVICT + TO_ACQUIT):
        again = replay(number)
        flagged.update(key for key in suspects if key in again and again[key].measure.level > Level.AGREES)
        if max(flagged.values(), default=0) >= TO_CONVICT:
            return {key for key in suspects if number - flagged[key] < TO_ACQUIT}
        if all(number - flagged[key] >= TO_ACQUIT for key in suspects):
            break
    # Rounding repeats itself on the same numbers. A fault that depends on the call's number does not.
    again = replay(0)
    return {key for key in suspects & again.keys() if again[key].measure.level == Level.AGREES}
