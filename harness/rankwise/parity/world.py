"""The ranks of a check: their mesh, and a side channel over which they exchange small values."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise.parity.layout import TENSOR, Layout

T = TypeVar("T")
U = TypeVar("U")


def device_mesh(layout: Layout, device_type: str) -> DeviceMesh:
    table = torch.arange(layout.shape.world_size).view(*layout.axes.values())
    return DeviceMesh(device_type, table, mesh_dim_names=tuple(layout.axes))


class World:
    """Every method is a collective. Rank 0 is the judge: it adds up what the ranks have measured."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_judge = self.rank == 0
        self.data_rank, self.leads = layout.data_rank(self.rank), layout.leads(self.rank)
        self.mesh = device_mesh(layout, device.type)
        self.data_mesh, self.tensor_mesh = self.mesh[layout.data_axes], self.mesh[TENSOR]
        self.data_group: Any = dist.group.WORLD
        if layout.tensor_ranks > 1 and self.data_mesh.ndim > 1:
            self.data_group, _ = dist.new_subgroups_by_enumeration(layout.data_groups())
        elif layout.tensor_ranks > 1:
            self.data_group = self.data_mesh.get_group()
        # A group of its own, so that a model's stray collective never pairs with one of the checker's.
        self.side = dist.new_group(backend="gloo", group_desc="the checker's group") if self.size > 1 else None
        self._solo_group: Any = None

    def solo_group(self) -> Any:
        """A group of this rank alone. Each rank gets one, since torch names a mesh's groups by how many a rank has."""
        if self._solo_group is None:
            self._solo_group, _ = dist.new_subgroups(group_size=1)
        return self._solo_group

    def everyone(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.side:
            dist.all_gather_object(values, value, group=self.side)
        return values

    def meet(self) -> None:
        if self.side:
            dist.barrier(self.side)

    def from_rank(self, rank: int, value: T) -> T:
        box = [value]
        if self.side:
            dist.broadcast_object_list(box, src=rank, group=self.side)
        return box[0]

    def to_judge(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size if self.is_judge else []
        if self.side:
            dist.gather_object(value, values or None, dst=0, group=self.side)
        return values

    def decided(self, value: T, decide: Callable[[list[T]], U]) -> U:
        """What the judge makes of every rank's value."""
        values = self.to_judge(value)
        decision: Any = decide(values) if self.is_judge else None
        answer: U = self.from_rank(0, decision)
        return answer
