"""A fake-quantising hook is added after the first epoch, and the compiled model never runs it (pytorch 117758)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
features = torch.randn(128, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=True)
loader = DataLoader(data, batch_size=16 // world, sampler=sampler)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


def quantise(module, inputs, output):
    return output + ((output * 2).round() / 2 - output).detach()


net = Model()
model = DDP(net) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
if FIXED:
    torch._dynamo.config.skip_nnmodule_hook_guards = False
if "--eager" not in sys.argv:
    model = torch.compile(model, backend="aot_eager")

for epoch in range(3):
    sampler.set_epoch(epoch)
    if epoch == 1:
        net.up.register_forward_hook(quantise)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT rank {rank}: weight sum {sum(p.sum().item() for p in net.parameters()):.4f}")
if world > 1:
    dist.destroy_process_group()
