"""The ranks of a check: their mesh, and a side channel over which rank 0, the judge, sees what each observed."""

import hashlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise.parity.observation import Key, Observation
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape

T = TypeVar("T")


def shape_of(mesh: DeviceMesh) -> MeshShape:
    names = mesh.mesh_dim_names or (("dp",) if mesh.ndim == 1 else None)
    if names is None:
        raise UsageError("the mesh needs names for its axes, such as dp and tp")
    shape = MeshShape.of(dict(zip(names, mesh.shape, strict=True)))
    if tuple(name for name, _ in shape.axes) != names or mesh.mesh.flatten().tolist() != [
        *range(dist.get_world_size())
    ]:
        raise UsageError("the mesh must hold all ranks in order, with its axes in the order replicate, dp, tp")
    return shape


class World:
    def __init__(self, shape: MeshShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.tp = shape.size("tp")
        names = ("replicate", "dp", "tp") if shape.size("replicate") > 1 else ("dp", "tp")
        table = torch.arange(self.size)
        self.mesh = DeviceMesh(device.type, table.view([shape.size(name) for name in names]), mesh_dim_names=names)
        self.data_mesh = self.mesh[names[:-1]]
        self.data_group: Any = dist.group.WORLD
        if self.tp > 1 and "replicate" in names:
            self.data_group, _ = dist.new_subgroups_by_enumeration(table.view(-1, self.tp).T.tolist())
        elif self.tp > 1:
            self.data_group = self.data_mesh.get_group()
        # A group of its own, so that a model's stray collective never pairs with one of the checker's.
        self._side = dist.new_group(backend="gloo", group_desc="the checker's group") if self.size > 1 else None

    @property
    def is_judge(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return self.rank // self.tp

    def everyone(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self._side:
            dist.all_gather_object(values, value, group=self._side)
        return values

    def from_judge(self, value: T) -> T:
        box = [value]
        if self._side:
            dist.broadcast_object_list(box, src=0, group=self._side)
        return box[0]

    def to_judge(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size if self.is_judge else []
        if self._side:
            dist.gather_object(value, values or None, dst=0, group=self._side)
        return values

    def collect(self, observation: Observation) -> list[Observation]:
        """On the judge, every rank's observation. A value that several ranks hold travels once, and is one object."""
        if not self._side:
            return [observation]
        digests = self.everyone({key: _digest(value) for key, value in observation.items()})
        earlier = {digest for theirs in digests[: self.rank] for digest in theirs.values()}
        new = {digest: observation[key] for key, digest in digests[self.rank].items() if digest not in earlier}
        values = dict(new)
        for theirs in self.to_judge({} if self.is_judge else new):
            values |= theirs
        views: list[dict[Key, Any]] = digests if self.is_judge else []
        return [{key: values[digest] for key, digest in view.items()} for view in views]


def _digest(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    content = value.resolve_conj().reshape(-1).view(torch.uint8).numpy().data if value.numel() else b""
    return f"{value.dtype}{tuple(value.shape)}{hashlib.sha1(content, usedforsecurity=False).hexdigest()}"
