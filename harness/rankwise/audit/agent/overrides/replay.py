"""Hand out the rows that the followed run fetched and drew, in their order."""

from collections.abc import Sequence

import torch

from rankwise.audit.trace.events import LoaderPass, Site
from rankwise.audit.trace.lead import Portion, Rows


class Cursor:
    """A position in a stream of rows."""

    def __init__(self, portions: Sequence[Portion], part: int = 0, parts: int = 1) -> None:
        self.portions = portions
        self.part = part
        self.parts = parts
        self._position = 0

    def take(self, rows: int) -> list[tuple[Portion, slice]] | None:
        """This rank's next rows, as slices of portions. None if the stream has too few."""
        start = self._position + self.part * rows
        stop = start + rows
        self._position += self.parts * rows
        taken = []
        for portion in self.portions:
            if start < portion.rows and stop > 0:
                taken.append((portion, slice(max(start, 0), min(stop, portion.rows))))
            start -= portion.rows
            stop -= portion.rows
            if stop <= 0:
                return taken
        return None


class Replay:
    def __init__(self, rows: Rows, is_same_script: bool) -> None:
        self.rows = rows
        self.is_same_script = is_same_script
        self._unclaimed_passes = list(rows.passes)
        self._unclaimed_sites = list(rows.draws)
        self._draws: dict[Site, tuple[Site, Cursor] | None] = {}

    def cursor_for(self, own: LoaderPass) -> Cursor | None:
        """The stream of the recorded pass that began at the same step, over a data set of that size if there is one."""
        # A script that fetches ahead begins its next pass a step early.
        near = [each for each in self._unclaimed_passes if abs(each.info.after_step - own.after_step) <= 1]
        near = [each for each in near if each.info.with_gradients == own.with_gradients]
        alike = [each for each in near if each.info.dataset_length == own.dataset_length]
        candidates = alike or [each for each in near if each.portions]
        if not candidates:
            return None
        chosen = min(candidates, key=lambda each: abs(each.info.after_step - own.after_step))
        self._unclaimed_passes.remove(chosen)
        return self._cursor(chosen.portions)

    def draw(self, site: Site, own: torch.Tensor) -> tuple[Site, torch.Tensor] | None:
        """What to return in place of a draw, and the recorded site that it is from."""
        if site not in self._draws:
            self._draws[site] = self._claim(site, own)
        if not (claimed := self._draws[site]):
            return None
        recorded_site, cursor = claimed
        taken = cursor.take(len(own) if own.ndim else 1)
        if taken is None or not all(_fits(portion, own) for portion, _ in taken):
            return None
        if site.function == "randperm" and taken[0][0].content.shape != own.shape:
            return None  # Parts of permutations make no permutation.
        parts = [torch.atleast_1d(portion.content.load())[rows] for portion, rows in taken]
        return recorded_site, torch.cat(parts).view(own.shape)

    def _claim(self, site: Site, own: torch.Tensor) -> tuple[Site, Cursor] | None:
        """The same line, or in another script the first line that draws the same kind of tensor."""
        alike = [
            each
            for each in self._unclaimed_sites
            if each._replace(line=site.line) == site and _fits(self.rows.draws[each][0], own)
        ]
        if site not in alike and (self.is_same_script or not alike):
            return None
        chosen = site if site in alike else alike[0]
        self._unclaimed_sites.remove(chosen)
        return chosen, self._cursor(self.rows.draws[chosen])

    def _cursor(self, portions: Sequence[Portion]) -> Cursor:
        return Cursor(portions, self.rows.part, self.rows.parts)


def _fits(portion: Portion, own: torch.Tensor) -> bool:
    stored = portion.content
    is_alike = stored.dtype == own.dtype or (stored.dtype.is_floating_point and own.is_floating_point())
    return is_alike and len(stored.shape) == own.ndim and stored.shape[1:] == own.shape[1:]
