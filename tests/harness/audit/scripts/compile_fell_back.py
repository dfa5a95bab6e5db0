"""Every block is given to torch.compile, but a graph break under activation checkpointing leaves all of them in eager.

    rankwise audit -- python compile_fell_back.py

Right answer: a fault or at least a warning that torch.compile was called and fell back, with the reason, as
`check` gives
with `uncompiled`. Not the same line as for a script that never calls torch.compile.
"""

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

seen = []


class Block(torch.nn.Linear):
    def forward(self, x):
        seen.append(1)  # a side effect, as a metrics logger has
        return super().forward(x).tanh()


torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.compile(checkpoint_wrapper(Block(8, 8)), backend="aot_eager") for _ in range(2)))
opt = torch.optim.AdamW(model.parameters())
for _ in range(6):
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
    opt.zero_grad()
print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
