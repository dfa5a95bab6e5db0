"""One small model under many layouts and optimizers: python layouts.py --layout hsdp --ranks 4 --optimizer muon

It forks its own ranks, unless torchrun has started them. With the default layout it is the reference.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
defaults = {"layout": "single", "ranks": 1, "optimizer": "adamw", "backend": "", "dropout": 0.0, "seed": 0}
defaults |= {"width": 24, "blocks": 2, "rows": 16, "steps": 100, "accumulate": 1, "scale_one_gradient": 1.0}
for name, default in defaults.items():
    parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
for name in ("batch-norm", "bf16", "checkpoint", "clip"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()

OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adamw": lambda parameters: optim.AdamW(parameters, 1e-3, foreach=False),
    "fused": lambda parameters: optim.Adam(parameters, 1e-3, fused=True),
    "rmsprop": lambda parameters: optim.RMSprop(parameters, 1e-3, foreach=False),
    "adagrad": lambda parameters: optim.Adagrad(parameters, 1e-2, foreach=False),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = (nn.BatchNorm1d if args.batch_norm else nn.LayerNorm)(args.width)
        self.up, self.down = nn.Linear(args.width, 4 * args.width), nn.Linear(4 * args.width, args.width)

    def forward(self, x):
        return x + F.dropout(self.down(F.relu(self.up(self.norm(x)))), args.dropout)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(args.blocks)), nn.Linear(args.width, 7)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if args.checkpoint else block(x)
        return self.head(x)


def parallelize(model, tp):
    if args.layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if args.layout == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=bool(args.backend))
    if args.layout in ("single", "by-hand"):
        return model
    names = ("copies", "dp") if args.layout == "hsdp" else ("dp", "tp")
    mesh = dist.init_device_mesh(
        "cpu", (2, 2) if args.layout == "hsdp" else (args.ranks // tp, tp), mesh_dim_names=names
    )
    if tp > 1:
        parallelize_module(model, mesh["tp"], {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()})
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if args.bf16 else MixedPrecisionPolicy()
    for buffer in model.buffers() if args.bf16 and args.layout != "tp" else ():
        buffer.data = buffer.bfloat16() if buffer.is_floating_point() else buffer  # FSDP2 casts only parameters.
    for module in (*model.blocks, model) if args.layout != "tp" else ():
        fully_shard(module, mesh=mesh if args.layout == "hsdp" else mesh["dp"], mp_policy=policy)
    return model


def new_optimizers(model):
    if args.optimizer != "muon":
        return [OPTIMIZERS[args.optimizer](model.parameters())]
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [optim.Muon(matrices, 1e-2), OPTIMIZERS["adamw"](rest)]


def clip(model):
    if args.layout == "fsdp1":
        model.clip_grad_norm_(0.3)
        return
    squares = [parameter.grad.square().sum() for parameter in model.parameters()]
    norm = float(sum(square.full_tensor() if isinstance(square, DTensor) else square for square in squares)) ** 0.5
    for parameter in model.parameters():
        parameter.grad.mul_(min(1.0, 0.3 / norm))


def train(rank, meeting):
    if args.ranks > 1:
        dist.init_process_group("gloo", meeting, rank=rank, world_size=args.ranks)
    tp = 2 if "tp" in args.layout else 1
    torch.manual_seed(args.seed)
    model = Model()
    for block in model.blocks if args.backend else ():
        block.compile(backend=args.backend)
    model = parallelize(model, tp)
    optimizers = new_optimizers(model)
    casts_itself = args.layout in ("fsdp2", "hsdp", "fsdp2+tp")
    for step in range(args.steps):
        generator = torch.Generator().manual_seed(1000 * args.seed + step)
        batch = (
            torch.randn(args.rows, args.width, generator=generator),
            torch.randint(7, (args.rows,), generator=generator),
        )
        for x, y in zip(*(part[rank // tp :: args.ranks // tp].chunk(args.accumulate) for part in batch), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16 and not casts_itself):
                logits = model(x)
            (F.cross_entropy(logits.float(), y) / args.accumulate).backward()
        for parameter in model.parameters() if args.layout == "by-hand" else ():
            dist.all_reduce(parameter.grad.div_(args.ranks))
        if args.scale_one_gradient != 1:
            next(model.parameters()).grad.mul_(args.scale_one_gradient)
        if args.clip:
            clip(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if args.ranks > 1:
        dist.destroy_process_group()


torch.set_num_threads(1)
if "RANK" in os.environ or args.ranks == 1:
    train(int(os.environ.get("RANK", 0)), "env://")
else:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, [f"file://{folder}/store"], args.ranks, start_method="fork")
