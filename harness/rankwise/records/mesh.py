"""The shape of a device mesh, as a marker or a flag gives it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from rankwise.records.errors import UsageError

AXES = ("replicate", "dp", "tp")
MAX_RANKS = 64


@dataclass(frozen=True)
class MeshShape:
    """Named axes, outermost first. Ranks of one tp group are neighbours."""

    axes: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, sizes: Mapping[str, object]) -> "MeshShape":
        checked = {}
        for name, size in sizes.items():
            if name not in AXES:
                raise UsageError(f"unknown mesh axis {name!r}; the axes are {', '.join(AXES)}")
            checked[name] = rank_count(size, f"mesh axis {name}")
        shape = cls(tuple((name, checked[name]) for name in AXES if name in checked))
        rank_count(shape.world_size, "the number of ranks")
        return shape

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        sizes: dict[str, int] = {}
        for part in text.lower().strip().removesuffix(",").split(","):
            name, _, size = (piece.strip() for piece in part.partition("="))
            if not size.isdecimal() or len(size) > 9:
                raise UsageError(f"bad mesh {text!r}: write it like dp=2,tp=2")
            if name in sizes:
                raise UsageError(f"bad mesh {text!r}: {name} is given twice")
            sizes[name] = int(size)
        return cls.of(sizes)

    def size(self, axis: str) -> int:
        return dict(self.axes).get(axis, 1)

    @property
    def world_size(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def data_ranks(self) -> int:
        """How many ranks get different data."""
        return self.size("replicate") * self.size("dp")

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes)


def rank_count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {value!r}")
    if value > MAX_RANKS:
        raise UsageError(f"{what} is {value}, above the limit of {MAX_RANKS} ranks")
    return value


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell a set of ranks as `rank 1` or `ranks 0-2, 5`."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"
