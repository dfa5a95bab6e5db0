"""Each pipeline stage clips by the norm of its own gradients only (torchtitan 596)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
features = torch.randn(128, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
sampler = DistributedSampler(data, num_replicas=1, rank=0, shuffle=True)  # every rank reads the whole batch
loader = DataLoader(data, batch_size=16, sampler=sampler)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({str(i): nn.Linear(16, 4 if i == 3 else 16) for i in range(4)})

    def forward(self, x):
        for name, layer in self.layers.items():
            x = layer(x) if name == "3" else x + F.gelu(layer(x))
        return x


model = Model()
if world > 1:
    for name in ("23", "01")[rank]:
        del model.layers[name]
    pipeline = ScheduleGPipe(PipelineStage(model, rank, world, torch.device("cpu")), 4, loss_fn=F.cross_entropy)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        if world == 1:
            F.cross_entropy(model(x), y).backward()
        elif rank == 0:
            pipeline.step(x)
        else:
            pipeline.step(target=y)
        square = nn.utils.get_total_norm([p.grad for p in model.parameters()]) ** 2
        if FIXED and world > 1:
            dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT rank {rank}:", {name: round(layer.weight.sum().item(), 4) for name, layer in model.layers.items()})
if world > 1:
    dist.destroy_process_group()
