"""Padded token batches, shuffled in the usual two ways. Healthy unless one of these is named:

labels    rank 1 does not shift its labels
forward   the distributed path gives blocks.2 another epsilon
backward  the distributed path halves the gradient that flows back through blocks.1
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
wrong = set(sys.argv[1:]) if size > 1 else set()


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.norm = nn.LayerNorm(16, eps=0.1 if index == 2 and "forward" in wrong else 1e-5)
        self.mix, self.damped = nn.Linear(16, 16), index == 1 and "backward" in wrong

    def forward(self, h):
        h = (h + h.detach()) / 2 if self.damped else h
        return h + self.mix(self.norm(h)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = (
            nn.Embedding(32, 16),
            nn.Sequential(*map(Block, range(4))),
            nn.Linear(16, 32),
        )

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


torch.manual_seed(0)
texts = [torch.randint(1, 32, (length,)) for length in torch.randint(4, 12, (64,)).tolist()]
model = Model()
if size > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(texts) if size > 1 else None
loader = DataLoader(
    texts, 8 // size, sampler=sampler, shuffle=sampler is None, collate_fn=lambda some: pad_sequence(some, True)
)
for tokens in loader:
    labels = tokens[:, :-1] if rank == 1 and "labels" in wrong else tokens[:, 1:]
    logits = model(tokens[:, :-1])
    (
        F.cross_entropy(logits.transpose(1, 2), labels.masked_fill(tokens[:, 1:] == 0, -100), reduction="sum")
        / len(tokens)
    ).backward()
    optimizer.step()
    optimizer.zero_grad()
