"""Healthy: DTensor tensor parallelism whose plan says that each rank brings its own rows."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
twin = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)).requires_grad_(False)
twin.load_state_dict(net.state_dict())
plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
parallelize_module(net, mesh, plan)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(5):
    mine = torch.randn(8, 6).chunk(2)[dist.get_rank()]
    out = net(mine)
    if step == 0:
        torch.testing.assert_close(out, twin(mine))  # the proof that this is healthy
    out.square().sum().backward()
    opt.step()
    opt.zero_grad()
