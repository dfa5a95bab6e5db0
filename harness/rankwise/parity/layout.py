"""The axes that a recipe uses, and which rank gets which data. Nothing else in a check does arithmetic on ranks."""

import math
from dataclasses import dataclass

from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe

REPLICATE, DP, EP, TP = "replicate", "dp", "ep", "tp"
# The ranks along these get batches of their own. Those along any other axis share one.
_DATA_AXES = (REPLICATE, DP, EP)
_REFUSED = {
    "pp": "a check has no pipeline schedule. `rankwise audit` checks a script that has one",
    "dp_replicate": f"call it {REPLICATE}",
    **dict.fromkeys(("dp_shard", "fsdp", "ddp"), f"call it {DP}"),
}


def is_fsdp(sharding: str | None) -> bool:
    return sharding in ("fsdp1", "fsdp2")


@dataclass(frozen=True)
class Layout:
    """The sizes of a mesh's axes. The data axes are outermost, so the ranks that share a batch are neighbours."""

    dp_replicate: int = 1
    dp_shard: int = 1
    # None where the mesh has no such axis.
    ep_axis: int | None = None
    # The axes whose ranks share a batch, in the user's order. tp is always among them.
    sharing: tuple[tuple[str, int], ...] = ((TP, 1),)

    @classmethod
    def of(cls, recipe: Recipe) -> "Layout":
        sizes = dict(recipe.shape.axes)
        for name in sizes.keys() & _REFUSED:
            raise UsageError(f"a recipe cannot use the mesh axis {name!r}: {_REFUSED[name]}")
        sharing = {name: size for name, size in sizes.items() if name not in _DATA_AXES}
        sharing.setdefault(TP, 1)
        layout = cls(sizes.get(REPLICATE, 1), sizes.get(DP, 1), sizes.get(EP), tuple(sharing.items()))
        if layout.ep > 1 and layout.sharding(recipe) in ("ddp", "fsdp1"):
            raise UsageError(f"{recipe.data_parallel} cannot leave out the experts of an ep axis; use fsdp2 or none")
        return layout

    @property
    def ep(self) -> int:
        return self.ep_axis or 1

    @property
    def tp(self) -> int:
        return dict(self.sharing)[TP]

    @property
    def axes(self) -> dict[str, int]:
        """The axes of the mesh that a case is given, outermost first."""
        replicate = {REPLICATE: self.dp_replicate} if self.dp_replicate > 1 else {}
        return replicate | {DP: self.dp_shard} | ({EP: self.ep} if self.ep_axis else {}) | dict(self.sharing)

    @property
    def data_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name in _DATA_AXES)

    @property
    def case_axes(self) -> tuple[str, ...]:
        """The axes along which the case itself must cut something."""
        return tuple(name for name, size in self.axes.items() if size > 1 and name not in (REPLICATE, DP))

    @property
    def shape(self) -> MeshShape:
        return MeshShape.of({name: size for name, size in self.axes.items() if size > 1} or {DP: 1})

    @property
    def data_ranks(self) -> int:
        """How many different batches there are in one call."""
        return self.dp_replicate * self.dp_shard * self.ep

    @property
    def ranks_per_batch(self) -> int:
        return math.prod(size for _, size in self.sharing)

    def data_rank(self, rank: int) -> int:
        """The number of the rank's batch."""
        return rank // self.ranks_per_batch

    def batch_owner(self, rank: int) -> int:
        """The first of the ranks that share this one's batch. It makes the batch, and runs the references on it."""
        return rank - rank % self.ranks_per_batch

    def data_groups(self) -> list[list[int]]:
        """The data-parallel groups, each of which has one rank for each batch."""
        size = self.data_ranks * self.ranks_per_batch
        return [list(range(first, size, self.ranks_per_batch)) for first in range(self.ranks_per_batch)]

    def sharding(self, recipe: Recipe) -> str | None:
        """The data parallelism that the recipe applies. There is none for one batch."""
        return recipe.data_parallel if self.data_ranks > 1 and recipe.data_parallel != "none" else None
