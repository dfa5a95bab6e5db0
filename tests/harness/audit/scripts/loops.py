"""One training script. --mistake a,b,c switches on mistakes, and features that are unusual but healthy."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

p = argparse.ArgumentParser()
p.add_argument("--mistake", default="none")
p.add_argument("--width", type=int, default=16)
p.add_argument("--layers", type=int, default=2)
p.add_argument("--batch", type=int, default=8)
p.add_argument("--total", type=int, default=40)
a = p.parse_args()
M = set(a.mistake.split(","))
many = "RANK" in os.environ
if many:
    dist.init_process_group("gloo")
rank, world = (dist.get_rank(), dist.get_world_size()) if many else (0, 1)
torch.manual_seed(rank if "seed-per-rank" in M else 0)
W = a.width


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Embedding(50, W, sparse=True) if "sparse" in M else nn.Linear(8, W)
        self.blocks = nn.ModuleList(nn.Linear(W, W) for _ in range(a.layers))
        self.norm = nn.BatchNorm1d(W) if "batchnorm" in M else nn.Identity()
        self.drop = nn.Dropout(0.9 if "other-dropout" in M and many else 0.1 if M & {"dropout", "other-dropout"} else 0)
        self.head = nn.Linear(W, 4)
        if "unused" in M:
            self.spare = nn.Linear(W, W)
        if "tied" in M:
            self.blocks[1].weight = self.blocks[0].weight

    def forward(self, x):
        x = self.inp((x[:, 0].abs() * 10).long() % 50 if "sparse" in M else x)
        for block in self.blocks:
            x = x + torch.tanh(block(x)) / a.layers
        return self.head(self.drop(self.norm(x)))


net = model = Net()
teacher = Net().requires_grad_(False).eval() if "teacher" in M else None
if "pretrained-not-loaded" in M:  # The one-process path loads the weights; the distributed one forgets to.
    pretrained = {k: torch.randn_like(v) * 0.3 for k, v in net.state_dict().items()}
    if not many:
        net.load_state_dict(pretrained)
if many and M & {"fsdp", "fsdp-root-forgotten", "meta-init-zero"}:
    from torch.distributed.fsdp import fully_shard

    for block in net.blocks:
        fully_shard(block)
    if "fsdp-root-forgotten" not in M:
        fully_shard(net)
    if "meta-init-zero" in M:  # As after to_empty() with a reset_parameters() that misses the blocks.
        for q in net.blocks.parameters():
            nn.init.zeros_(q)
elif many and "no-ddp" not in M:
    model = DDP(net, find_unused_parameters="unused" in M)
    if "fp16-hook" in M:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(None, fp16_compress_hook)


class OwnSGD:  # Not a torch.optim.Optimizer.
    def __init__(self, params):
        self.params = list(params)

    def zero_grad(self, set_to_none=True):
        for q in self.params:
            q.grad = None

    @torch.no_grad()
    def step(self):
        for q in self.params:
            q -= 0.05 * q.grad


body = [q for n, q in net.named_parameters() if not n.startswith("head")]
if M & {"second-never-steps", "two-optimizers", "second-every-4"}:
    opts = [torch.optim.AdamW(net.head.parameters(), 1e-2), torch.optim.SGD(body, 0.1)]
elif "optimizer-on-rank0-only" in M and rank:
    opts = []
elif "own-optimizer" in M:
    opts = [OwnSGD(net.parameters())]
elif "own-optimizer-for-body" in M:
    opts = [torch.optim.AdamW(net.head.parameters(), 1e-2), OwnSGD(body)]
elif "zero" in M and many:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    opts = [ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=1e-2)]
elif "localsgd" in M:
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 1), post_localSGD_hook)
    opts = [PostLocalSGDOptimizer(torch.optim.SGD(net.parameters(), 0.1), PeriodicModelAverager(4, 1))]
elif "in-backward" in M:
    each, opts = {q: torch.optim.SGD([q], 0.1) for q in net.parameters()}, []

    def hook(q):
        each[q].step()
        each[q].zero_grad()

    for q in each:
        q.register_post_accumulate_grad_hook(hook)
elif M & {"sparse", "sgd"}:
    opts = [torch.optim.SGD(net.parameters(), 0.1)]
else:
    opts = [torch.optim.AdamW(net.parameters(), 1e-2, weight_decay=0 if "zeroed-before-step" in M else 0.01)]
sched = (
    torch.optim.lr_scheduler.LambdaLR(opts[0], lambda s: s / 100) if M & {"warmup", "scheduler-never-steps"} else None
)
scaler = torch.amp.GradScaler(
    "cpu", init_scale=1e38 if "scaler-overflows" in M else 1024.0, enabled=bool(M & {"scaler", "scaler-overflows"})
)

g = torch.Generator().manual_seed(1)
X, Y = torch.randn(a.total * a.batch, 8, generator=g), torch.randn(a.total * a.batch, 4, generator=g)
if "workers" in M:
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    data = TensorDataset(X, Y)
    batches = DataLoader(
        data, a.batch // world, sampler=DistributedSampler(data, world, rank, shuffle=False), num_workers=1
    )
else:
    part = slice(None) if "same-data" in M else slice(rank, None, world)
    batches = ((x[part], y[part]) for x, y in zip(X.split(a.batch), Y.split(a.batch), strict=True))

for step, (x, y) in enumerate(batches, 1):
    if teacher:
        y = teacher(x)
    loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    if "log-reduce" in M and many:  # Only to print the mean loss on rank 0.
        dist.reduce(loss.detach().clone(), 0)
    if "zeroed-before-step" in M:
        opts[0].zero_grad(set_to_none=False)
    for n, opt in enumerate(opts):
        if n and ("second-never-steps" in M or ("second-every-4" in M and step % 4)):
            continue
        scaler.step(opt) if scaler.is_enabled() else opt.step()
        opt.zero_grad()
    scaler.update()
    if "warmup" in M:
        sched.step()
    if step == 1 and rank == world - 1 and "abort" in M:
        os.abort()
    if step == 1 and "caught-error" in M:
        print("training failed: out of memory")
        break
if many:
    dist.destroy_process_group()
