"""Context parallelism: the loss is multiplied by the ranks, and the gradients not divided (Megatron-LM 906)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randint(32, (128, 9)))
sampler = DistributedSampler(data, num_replicas=1, rank=0, shuffle=True)  # every rank reads the whole batch
loader = DataLoader(data, batch_size=16, sampler=sampler)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(32, 16), nn.Embedding(8, 16)
        self.q, self.kv, self.head = nn.Linear(16, 16), nn.Linear(16, 32, bias=False), nn.Linear(16, 32)

    def forward(self, tokens, positions):
        h = self.embed(tokens) + self.place(positions)
        kv = self.kv(h)
        if world > 1:
            kv = torch.cat(collectives.all_gather(kv), 1)
        visible = positions[:, None] >= torch.arange(8)
        return self.head(h + F.scaled_dot_product_attention(self.q(h), *kv.chunk(2, -1), attn_mask=visible))


model = net = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
mine = torch.arange(8).chunk(world)[rank]

for epoch in range(3):
    sampler.set_epoch(epoch)
    for (tokens,) in loader:
        logits = model(tokens[:, mine], mine)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, mine + 1].flatten(), reduction="sum") / (8 * len(tokens))
        (loss * world).backward()
        if world > 1:
            for p in model.parameters():
                dist.all_reduce(p.grad)
                p.grad /= world if FIXED else 1
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT rank {rank}: weight sum {sum(p.sum().item() for p in net.parameters()):.4f}")
if world > 1:
    dist.destroy_process_group()
