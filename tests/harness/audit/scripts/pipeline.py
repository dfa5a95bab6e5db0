"""Two pipeline stages that each hold one end of a tied embedding. `python pipeline.py` is the same in one process.

torchrun --nproc-per-node 2 pipeline.py [--mistake tie-not-reduced | microbatches-summed]
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

mistake = sys.argv[-1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleDict(
            {str(i): nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for i in range(4)}
        )

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = x + layer(x)
        return self.head(x) if self.head else x


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.manual_seed(0)
model, split = Model(), "RANK" in os.environ
if split:
    dist.init_process_group("gloo")
    first = dist.get_rank() == 0
    for name in ("2", "3") if first else ("0", "1"):
        del model.layers[name]
    setattr(model, "head" if first else "embed", None)
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=loss_of, scale_grads=mistake != "microbatches-summed")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for step in range(1000):
    tokens = torch.randint(40, (8, 7), generator=torch.Generator().manual_seed(step))
    x, y = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    if not split:
        loss_of(model(x), y).backward()
    else:
        schedule.step(x) if first else schedule.step(target=y)
        if mistake != "tie-not-reduced":
            dist.all_reduce((model.embed if first else model.head).weight.grad)
    optimizer.step()
    optimizer.zero_grad()
