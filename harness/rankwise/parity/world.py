"""The ranks of a check: their mesh, and the collectives with which the check itself exchanges small values."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise.internals.distributed import with_last_two_axes_as_one
from rankwise.parity.layout import EP, Layout
from rankwise.simulation.rank import simulated_rank

T = TypeVar("T")
U = TypeVar("U")


def device_mesh(axes: Mapping[str, int], device_type: str) -> DeviceMesh:
    ranks = torch.arange(math.prod(axes.values())).view(*axes.values())
    return DeviceMesh(device_type, ranks, mesh_dim_names=tuple(axes))


class World:
    """This rank's view of all ranks. Making it is a collective, and so is every method. Only real ranks `gather`."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._simulation = simulated_rank()
        self.is_simulated = self._simulation is not None
        # Those that run, and so take part in the methods.
        self.ranks = self._simulation.ranks if self._simulation else range(self.size)
        self.is_rank_0 = self.rank == 0
        self.data_rank = layout.data_rank(self.rank)
        self.owns_batch = layout.batch_owner(self.rank) == self.rank
        self.mesh = device_mesh(layout.axes, device.type)
        # FSDP spans the first for most parameters, and the second for experts.
        self.data_mesh = self.expert_mesh = self.mesh[tuple(axis for axis in layout.data_axes if axis != EP)]
        if layout.ep > 1:
            self.data_mesh = with_last_two_axes_as_one(self.mesh[layout.data_axes])
        # The groups along the axes whose ranks share a batch.
        self.sharing_groups = [self.mesh.get_group(axis) for axis, size in layout.sharing if size > 1]
        # It has one rank for each batch.
        self.data_group: Any = dist.group.WORLD
        if layout.ranks_per_batch > 1 and self.data_mesh.ndim > 1:
            self.data_group, _ = dist.new_subgroups_by_enumeration(layout.data_groups())
        elif layout.ranks_per_batch > 1:
            self.data_group = self.data_mesh.get_group()
        # A group of its own, so that a model's stray collective never pairs with one of the check's.
        has_peers = self.size > 1 and not self.is_simulated
        self._group = dist.new_group(backend="gloo", group_desc="the checker's group") if has_peers else None
        self._solo_group: Any = None

    def solo_group(self) -> Any:
        """A group of this rank alone. Each rank gets one, since torch names a mesh's groups by how many a rank has."""
        if self._solo_group is None:
            self._solo_group, _ = dist.new_subgroups(group_size=1)
        return self._solo_group

    def all_gather(self, value: T) -> list[T]:
        if self._simulation:
            return self._simulation.all_gather(value)
        values: list[Any] = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def barrier(self) -> None:
        if self._simulation:
            self.all_gather(None)
        elif self._group:
            dist.barrier(self._group)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        values = self.all_gather(value) if self._simulation else [value]
        if self._group:
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def gather(self, value: T) -> list[T]:
        """All ranks' values on rank 0, and an empty list on the others."""
        values: list[Any] = [value] * self.size if self.is_rank_0 else []
        if self._group:
            dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def all_reduce(self, value: T, reduce: Callable[[list[T]], U]) -> U:
        """What `reduce` makes of all ranks' values. It runs on rank 0 alone."""
        values = self.gather(value)
        reduced: Any = reduce(values) if self.is_rank_0 else None
        result: U = self.broadcast(reduced)
        return result
