"""The shape of a device mesh, as a marker or a flag gives it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from rankwise.records.errors import UsageError

# A mesh of only these has them in this order.
USUAL_AXES = ("replicate", "dp", "tp")
MAX_RANKS, MAX_SIMULATED_RANKS = 64, 131_072


@dataclass(frozen=True)
class MeshShape:
    """A mesh's named axes and their sizes, outermost first. Neighbouring ranks differ in the last axis."""

    axes: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, sizes: Mapping[str, object]) -> "MeshShape":
        names = sorted(sizes, key=USUAL_AXES.index) if sizes.keys() <= {*USUAL_AXES} else list(sizes)
        shape = cls(tuple((name, rank_count(sizes[name], f"mesh axis {name}")) for name in names))
        rank_count(shape.world_size, "the number of ranks")
        return shape

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        sizes: dict[str, int] = {}
        for part in text.lower().strip().removesuffix(",").split(","):
            name, _, size = (piece.strip() for piece in part.partition("="))
            if not name.isidentifier() or not size.isdecimal() or len(size) > 9:
                raise UsageError(f"bad mesh {text!r}: write it like dp=2,tp=2")
            if name in sizes:
                raise UsageError(f"bad mesh {text!r}: {name} is given twice")
            sizes[name] = int(size)
        return cls.of(sizes)

    @property
    def world_size(self) -> int:
        return math.prod(size for _, size in self.axes)

    def axes_spanned_by(self, ranks: Iterable[int]) -> tuple[str, ...]:
        """The axes along which these ranks differ."""
        rest, spanned = set(ranks), []
        for name, size in reversed(self.axes):
            spanned += [name] if len({rank % size for rank in rest}) > 1 else []
            rest = {rank // size for rank in rest}
        return tuple(reversed(spanned))

    def refuse_if_too_large_to_run(self, advice: str = "") -> None:
        if (size := self.world_size) > MAX_RANKS:
            raise UsageError(f"the number of ranks is {size}, above the limit of {MAX_RANKS} real ranks{advice}")

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes)


def rank_count(value: object, what: str) -> int:
    """A user's number of ranks, or a UsageError that calls it `what`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {value!r}")
    if value > MAX_SIMULATED_RANKS:
        limits = f"{MAX_RANKS} real ranks, and of {MAX_SIMULATED_RANKS} simulated ones"
        raise UsageError(f"{what} is {value}, above the limit of {limits}")
    return value


def spans(numbers: Iterable[int]) -> str:
    """Spell a set of numbers as `0-2, 5`."""
    ordered = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell a set of ranks as `rank 1` or `ranks 0-2, 5`."""
    distinct = set(ranks)
    return f"rank {spans(distinct)}" if len(distinct) == 1 else f"ranks {spans(distinct)}"
