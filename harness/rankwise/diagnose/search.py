"""Find the one candidate that matters, in a number of trials that grows with the logarithm of their count."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def find_culprit(candidates: Sequence[T], cures: Callable[[tuple[T, ...]], bool | None]) -> T | None:
    """The candidate that cures the fault when it alone is switched off, if the search finds one.

    `cures` gives None when switching those off breaks something else. Both halves are then searched.
    """

    def search(group: tuple[T, ...], known_to_cure: bool) -> T | None:
        if len(group) == 1:
            return group[0] if cures(group) else None
        if not group or (not known_to_cure and cures(group) is False):
            return None
        left, right = group[: len(group) // 2], group[len(group) // 2 :]
        outcome = cures(left)
        if outcome is not False and (found := search(left, True)) is not None:
            return found
        return search(right, known_to_cure and outcome is False)

    everything = tuple(candidates)
    outcome = cures(everything) if everything else False
    return None if outcome is False else search(everything, True)
