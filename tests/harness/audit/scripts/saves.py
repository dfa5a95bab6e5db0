"""Long epochs with evaluation, a moving average and a resume, in one of several formats: saves.py FORMAT [WORD...]

FORMAT is torch, safetensors, dcp or async. It saves every 6 steps, or with `each-epoch` at each epoch's end.
Features: sgd, fsdp, dropout, recompute, compile, odd-validation, length-from-data-set, clock.
Faults: no-optimizer, no-weights, no-random-state, no-counter.
"""

import copy
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

form, *words = sys.argv[1:]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 14), nn.Tanh(), nn.Dropout(0.1 if "dropout" in words else 0))
        self.head = nn.Linear(14, 6)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False) if "recompute" in words else self.body(x))


torch.manual_seed(int(os.environ.get("SEED", 0)))
rows, held_out = (
    torch.randn(int(os.environ.get("ROWS", 8004)), 6),
    torch.randn(4001 if "odd-validation" in words else 4000, 6),
)
model = net = Net()
average = copy.deepcopy(net).requires_grad_(False).eval()
if "compile" in words:
    net.compile(backend="aot_eager")
if size > 1 and "fsdp" in words:
    for module in (net, average):
        fully_shard(module)
elif size > 1:
    model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(time.time_ns() if "clock" in words else 1 + rank)
sampler = DistributedSampler(rows, size, rank)
loader = DataLoader(rows, 8 // size, sampler=sampler)
optimizer = (torch.optim.SGD if "sgd" in words else torch.optim.AdamW)(net.parameters(), lr=0.01)
length = -(-len(rows) // 8) if "length-from-data-set" in words else len(loader)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * length)
progress = {"step": 0, "schedule": schedule.state_dict()}


def state():
    weights, moments = get_state_dict(net, optimizer)
    return {
        "weights": weights,
        "moments": moments,
        "average": average.state_dict(),
        "progress": copy.deepcopy(progress),
    }


def save():
    progress["schedule"] = schedule.state_dict()
    os.makedirs("run", exist_ok=True)
    torch.save(torch.get_rng_state(), f"run/random-{rank}.pt")
    saved = state()
    if form in ("dcp", "async"):
        return (dcp.save if form == "dcp" else dcp.async_save)(saved, checkpoint_id="run", process_group=saving)
    if rank == 0 and form == "safetensors":
        from safetensors.torch import save_file

        save_file(saved.pop("weights"), "run/weights.safetensors")
    if rank == 0:
        torch.save(saved, "run/state.pt")


def load():
    saved = fresh = state()
    if form in ("dcp", "async"):
        dcp.load(saved, checkpoint_id="run")
    else:
        saved = torch.load("run/state.pt")
    if form == "safetensors":
        from safetensors.torch import load_file

        saved["weights"] = load_file("run/weights.safetensors")
    weights = fresh["weights"] if "no-weights" in words else saved["weights"]
    moments = fresh["moments"] if "no-optimizer" in words else saved["moments"]
    set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=moments)
    average.load_state_dict(saved["average"])
    schedule.load_state_dict(saved["progress"]["schedule"])
    progress["step"] = saved["progress"]["step"]
    has_state = os.path.exists(f"run/random-{rank}.pt") and "no-random-state" not in words
    return torch.load(f"run/random-{rank}.pt") if has_state else None


saving = dist.new_group(backend="gloo") if dist.is_initialized() else None
random_state = load() if os.path.exists("run") else None
first_epoch, skipped = divmod(progress["step"], length)
skipped *= "each-epoch" not in words
pending, counter = None, 0 if "no-counter" in words else progress["step"]
for epoch in range(first_epoch, 2):
    sampler.set_epoch(epoch)
    for index, x in enumerate(loader):
        if epoch == first_epoch and index < skipped:
            continue
        if random_state is not None and "each-epoch" not in words:
            torch.set_rng_state(random_state)
        random_state = None
        counter += 1
        (model(x) - x.flip(1) * min(counter / 4, 1) + (counter < 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        progress["step"] += 1
        if index + 1 == len(loader) if "each-epoch" in words else progress["step"] % 6 == 0:
            if form == "async" and pending:
                pending.result()
            pending = save()
    net.eval()
    with torch.no_grad():
        validation = DataLoader(held_out, 8, sampler=DistributedSampler(held_out, size, rank, shuffle=False))
        print(epoch, sum((net(x) - x.flip(1)).square().sum().item() for x in validation))
    net.train()
