"""The axes that a recipe uses, and which rank gets which data. Nothing else in a check does arithmetic on ranks."""

from dataclasses import dataclass

from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe

REPLICATE, DATA, TENSOR = "replicate", "dp", "tp"


def is_fsdp(sharding: str | None) -> bool:
    return sharding in ("fsdp1", "fsdp2")


@dataclass(frozen=True)
class Layout:
    """The sizes of the three axes. The tp axis is innermost, and the ranks of one tp group get the same data."""

    replicas: int = 1
    shards: int = 1
    tensor_ranks: int = 1

    @classmethod
    def of(cls, recipe: Recipe) -> "Layout":
        sizes = dict(recipe.shape.axes)
        if foreign := [name for name in sizes if name not in (REPLICATE, DATA, TENSOR)]:
            raise UsageError(
                f"a recipe cannot use the mesh axis {foreign[0]!r}: it knows {REPLICATE}, {DATA} and {TENSOR}"
            )
        layout = cls(sizes.get(REPLICATE, 1), sizes.get(DATA, 1), sizes.get(TENSOR, 1))
        if layout.sharding(recipe) == "ddp" and layout.tensor_ranks > 1:
            raise UsageError("DDP cannot be combined with tp > 1; use fsdp2 or fsdp1")
        return layout

    @property
    def axes(self) -> dict[str, int]:
        """The axes of the mesh that a case is given, outermost first."""
        axes = {DATA: self.shards, TENSOR: self.tensor_ranks}
        return {REPLICATE: self.replicas} | axes if self.replicas > 1 else axes

    @property
    def data_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name != TENSOR)

    @property
    def shape(self) -> MeshShape:
        return MeshShape.of({name: size for name, size in self.axes.items() if size > 1} or {DATA: 1})

    @property
    def data_ranks(self) -> int:
        """How many different batches there are in one call."""
        return self.replicas * self.shards

    def data_rank(self, rank: int) -> int:
        """The number of the rank's batch."""
        return rank // self.tensor_ranks

    def is_leader(self, rank: int) -> bool:
        """Whether the rank is the first of its tp group. It makes the group's batch, and runs the references on it."""
        return rank % self.tensor_ranks == 0

    def leader_of(self, rank: int) -> int:
        return rank - rank % self.tensor_ranks

    def data_groups(self) -> list[list[int]]:
        """The data-parallel groups, each of which has one rank for each batch."""
        size = self.data_ranks * self.tensor_ranks
        return [list(range(first, size, self.tensor_ranks)) for first in range(self.tensor_ranks)]

    def sharding(self, recipe: Recipe) -> str | None:
        """The data parallelism that the recipe applies. There is none for one batch."""
        return recipe.data_parallel if self.data_ranks > 1 and recipe.data_parallel != "none" else None
