"""The split backward looks for a stage's weights before FSDP2 has gathered them again, and finds only their shards."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

from two_ranks import on_two_ranks


def show(_):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    numbers = range(mesh.get_rank(), 4, 2)
    parts = [nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=mesh["dp"])) for _ in numbers]
    stages = [
        PipelineStage(fully_shard(part, mesh=mesh["dp"]), number, 4, torch.device("cpu"), group=mesh["pp"].get_group())
        for part, number in zip(parts, numbers, strict=True)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=nn.functional.mse_loss)
    x = torch.randn(4, 4)
    schedule.step(x) if mesh.get_rank() == 0 else schedule.step(target=x)
    # The last bias has a gradient that is easy to state: that of the mean over all four microbatches.
    weights = [[p.full_tensor() for p in part.parameters()] for part in parts]
    torch.distributed.all_gather_object(both := [None, None], weights)
    y = x
    for number in range(4):
        y = nn.functional.linear(y, *both[number % 2][number // 2])
    seen, expected = parts[1][0].bias.grad, (y - x).sum(0) / 8
    if mesh.get_rank() == 1:
        assert seen is not None and torch.allclose(seen.full_tensor(), expected), "zero-bubble-resharded-weights"


if __name__ == "__main__":
    on_two_ranks(show)
