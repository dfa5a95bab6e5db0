"""Patterns: what is regular about a mismatch, and so hints at its cause."""

import math
from dataclasses import dataclass
from typing import ClassVar

from rankwise.records.findings import TensorKind
from rankwise.records.mesh import name_ranks, spans

_PLURALS = {TensorKind.GRAD: "gradients", TensorKind.INPUT_GRAD: "input gradients"}
_LONGEST_LIST_OF_ROWS = 60
# A factor this close to the size of a mesh axis is taken to be that size.
_FACTOR_TOLERANCE = 0.01


class Pattern:
    """The base of all patterns. Stored verdicts and signatures hold `kind`."""

    kind: ClassVar[str]

    @property
    def text(self) -> str:
        raise NotImplementedError

    def as_json(self) -> dict[str, str]:
        return {"kind": self.kind, "text": self.text}


@dataclass(frozen=True)
class CommonFactor(Pattern):
    """`count` of the `total` tensors of one kind are the reference's times the same factor."""

    kind = "factor"
    tensor_kind: TensorKind
    factor: float
    count: int
    total: int
    # The name and size of each group of ranks that could explain the factor.
    axes: tuple[tuple[str, int], ...] = ()

    def is_about(self, factor: float) -> bool:
        return factor != 1 and math.isclose(self.factor, factor, rel_tol=_FACTOR_TOLERANCE)

    @property
    def text(self) -> str:
        which = f"all {self.total}" if self.count == self.total else f"{self.count} of {self.total}"
        plural = _PLURALS.get(self.tensor_kind, f"{self.tensor_kind}s")
        text = f"{which} {plural} are {self.factor:#.4g} times the reference's"
        for name, size in self.axes:
            if self.is_about(size):
                return f"{text}: a sum over the {size} {name} ranks where a mean was meant?"
            if self.is_about(1 / size):
                return f"{text}: divided by the {size} {name} ranks once too often?"
        return text


@dataclass(frozen=True)
class WrongRows(Pattern):
    """Only some of a tensor's `total` rows are wrong."""

    kind = "rows"
    label: str
    rows: frozenset[int]
    total: int

    @property
    def text(self) -> str:
        which = spans(self.rows)
        if len(which) >= _LONGEST_LIST_OF_ROWS:
            which = f"{min(self.rows)} to {max(self.rows)}, with gaps"
        return f"only {len(self.rows)} of the {self.total} rows of {self.label} are wrong: {which}"


@dataclass(frozen=True)
class WrongShards(Pattern):
    """Only these ranks' shards are wrong."""

    kind = "shard"
    ranks: tuple[int, ...]

    @property
    def text(self) -> str:
        return f"only the shards of {name_ranks(self.ranks)} are wrong"


@dataclass(frozen=True)
class LaterCall(Pattern):
    """The first `agreed` calls were right."""

    kind = "later call"
    agreed: int

    @property
    def text(self) -> str:
        earlier = "the first call" if self.agreed == 1 else f"the first {self.agreed} calls"
        return f"{earlier} agreed: is something kept from one call to the next?"
