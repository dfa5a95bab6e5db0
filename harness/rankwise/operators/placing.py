"""Make a DTensor of a whole tensor, without communication. A reproducer carries the source of `place`."""

from collections.abc import Iterable

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

# One tensor's placement on each axis of the mesh, as source text.
Placed = tuple[str, ...]
REPLICATE, PARTIAL, ROWS, COLUMNS = "Replicate()", "Partial()", "Shard(0)", "Shard(1)"


def placements_of(placed: Placed) -> list[Placement]:
    return [eval(text, {"Partial": Partial, "Replicate": Replicate, "Shard": Shard}) for text in placed]


def shard_gradients(outputs: Iterable[object], dim: int | None) -> None:
    """Make the gradient of each output that has that dimension arrive sharded along it."""
    for output in outputs:
        if isinstance(output, DTensor) and output.requires_grad and dim is not None and dim < output.ndim:
            output.register_hook(lambda g: g.redistribute(placements=[Shard(dim)] * g.device_mesh.ndim))


def place(whole: torch.Tensor, mesh: DeviceMesh, placements: list[Placement]) -> DTensor:
    cuts = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(whole.detach().to(mesh.device_type), mesh, cuts, src_data_rank=None).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement.is_partial() and mesh.size(axis) > 1:
            extra = torch.where(local.isfinite() & (local != 0), local, 1)  # The terms differ, and their sum is exact.
            terms = [local + extra, -extra, torch.zeros_like(local)]
            local = terms[min(mesh.get_local_rank(axis), 2)]
    placed = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    return placed.requires_grad_(whole.requires_grad)  # type: ignore[return-value]
