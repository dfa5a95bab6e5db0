"""Sequences packed into one row with offsets. The one fault is in the loss: a mean per rank, not over all tokens.

TR="torchrun --master-addr 127.0.0.1 --nproc-per-node 2"
    rankwise audit --against "python packed_place.py" -- $TR packed_place.py            # right answer: pass
    rankwise audit --against "python packed_place.py" -- $TR packed_place.py --fault    # mismatch, at the loss

The offsets are the same with and without --fault, so they must not be named as the first wrong thing.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if world > 1:
    dist.init_process_group("gloo")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(64, 16), torch.nn.Linear(16, 64)

    def forward(self, tokens, offsets):
        h = self.embed(tokens)[0]
        return self.head(torch.cat([part.cumsum(0).tanh() for part in h.tensor_split(offsets[1:-1].tolist())]))[None]


def pack(rows):
    return torch.cat(rows)[None], torch.tensor([0] + [len(r) for r in rows]).cumsum(0)


torch.manual_seed(0)
rows = [torch.randint(64, (int(n),)) for n in torch.randint(3, 20, (32,))]
model = Net()
if world > 1:
    model = torch.nn.parallel.DistributedDataParallel(model)
opt = torch.optim.SGD(model.parameters(), 0.1)
for tokens, offsets in DataLoader(rows, 4 // world, sampler=range(rank, 32, world), collate_fn=pack):
    total = torch.nn.functional.cross_entropy(
        model(tokens=tokens, offsets=offsets)[0], (tokens[0] + 1) % 64, reduction="sum"
    )
    count = torch.tensor(float(tokens.numel()))
    if world > 1 and "--fault" not in sys.argv:
        dist.all_reduce(count)
        count /= world
    (total / count).backward()
    opt.step()
    opt.zero_grad()
if world > 1:
    dist.destroy_process_group()
