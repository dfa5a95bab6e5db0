"""A ZeRO-style optimizer: it averages gradients itself, and each rank keeps momentum for its own rows only.

TR="torchrun --master-addr 127.0.0.1 --nproc-per-node 2"

A. Healthy. Each rank saves and loads its own state file, and the script asserts that the load is exact.
     rankwise audit --resume-with "$TR own_shard_optimizer.py --resume" -- $TR own_shard_optimizer.py
   Right answer: pass.
B. Broken: the gradients are never averaged, so each slice is trained on one rank's data only.
     rankwise audit --against "python own_shard_optimizer.py --nosave" -- $TR own_shard_optimizer.py --nosave --fault
   Right answer: mismatch (the updated weights differ from one process's), and a pass without --fault.
C. Broken: every rank loads rank 0's momentum for its own rows.
     rankwise audit --resume-with "$TR own_shard_optimizer.py --resume --load-rank0" -- $TR own_shard_optimizer.py
   Right answer: mismatch in resume. With --noise on both commands (random input noise, whose state is not
   saved): the same.
"""

import os
import sys

import torch
import torch.distributed as dist

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if world > 1:
    dist.init_process_group("gloo")


class Sliced(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                g = p.grad.clone()
                if world > 1 and "--fault" not in sys.argv:
                    dist.all_reduce(g)
                    g /= world
                mine = p.chunk(world)[rank]
                m = self.state[p].setdefault("m", torch.zeros_like(mine))
                mine.sub_(m.mul_(0.9).add_(g.chunk(world)[rank]), alpha=group["lr"])
                if world > 1:
                    dist.all_gather_into_tensor(p, mine.clone())


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
opt = Sliced(model.parameters(), {"lr": 0.05})
x, y = torch.randn(12, 8, 8), torch.randn(12, 8, 4)
first = 0
if "--resume" in sys.argv:
    saved = torch.load("slice0.pt" if "--load-rank0" in sys.argv else f"slice{rank}.pt")
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["opt"])
    first = saved["next"]
    assert all(torch.equal(opt.state[p]["m"], saved["opt"]["state"][i]["m"]) for i, p in enumerate(model.parameters()))
for i in range(first, 12):
    torch.nn.functional.mse_loss(
        model(x[i].chunk(world)[rank] + (0.1 * torch.randn(8 // world, 8) if "--noise" in sys.argv else 0)),
        y[i].chunk(world)[rank],
    ).backward()
    opt.step()
    opt.zero_grad()
    if i == 5 and "--nosave" not in sys.argv:
        torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "next": i + 1}, f"slice{rank}.pt")
print("final", sum(p.sum().item() for p in model.parameters()))
if world > 1:
    dist.destroy_process_group()
