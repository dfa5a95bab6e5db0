"""Find the one candidate that matters, in a number of trials that grows with the logarithm of their count."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def find_culprit(candidates: Sequence[T], passes_without: Callable[[tuple[T, ...]], bool | None]) -> T | None:
    """The candidate without which the check passes, if a bisection finds one.

    `passes_without` gives None when switching those off breaks something else. Both halves are then searched.
    """

    def search(group: tuple[T, ...], may_hold_it: bool) -> T | None:
        """With `may_hold_it`, the trial of the whole group is skipped."""
        if len(group) == 1:
            return group[0] if passes_without(group) else None
        if not group or (not may_hold_it and passes_without(group) is False):
            return None
        middle = len(group) // 2
        left, right = group[:middle], group[middle:]
        without_left = passes_without(left)
        if without_left is not False and (found := search(left, True)) is not None:
            return found
        return search(right, may_hold_it and without_left is False)

    everything = tuple(candidates)
    if not everything or passes_without(everything) is False:
        return None
    return search(everything, True)
