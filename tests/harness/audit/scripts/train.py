"""A small language model, trained as people write it by hand. `python train.py` is the same training in one process.

    torchrun --nproc-per-node 4 train.py --tp 2 --accumulate 2 --checkpoint --compile

`--mistake NAME` puts in one well-known mistake. expected.toml lists them.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH = 64, 32, 8, 12, 8

parser = argparse.ArgumentParser()
for name, default in {"tp": 1, "accumulate": 1, "steps": 1000, "dropout": 0.0, "mistake": ""}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
for name in ("ddp", "checkpoint", "compile", "bf16", "meta"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()
mistake = args.mistake


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(F.silu(self.up(self.norm2(x)))), args.dropout, self.training)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.layers = nn.ModuleDict({str(i): Block() for i in range(2)})
        self.register_buffer("positions", position_table(), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        if mistake != "embedding-into-block":
            x = x + self.positions.to(x.dtype)
        for layer in self.layers.values():
            keep = mistake != "recomputed-dropout"
            x = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=keep) if args.checkpoint else layer(x)
        return self.head(x)


def position_table():
    return torch.sin(torch.arange(LENGTH)[:, None] * torch.linspace(0.1, 2, WIDTH))


def global_batch(step):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (BATCH, 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths, -100)


def clip(parameters, limit):
    grads = [p.grad for p in parameters if p.grad is not None]
    if mistake == "clip-by-local-norm":
        grads = [g.to_local() if isinstance(g, DTensor) else g for g in grads]
    squares = [g.square().sum() for g in grads]
    norm = sum(s.full_tensor() if isinstance(s, DTensor) else s for s in squares).sqrt()
    for g in grads:
        g.mul_(min(1.0, limit / float(norm)))


def new_optimizer():
    return torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)


world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
dp, dp_rank = world // args.tp, rank // args.tp
if world > 1:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dp, args.tp), mesh_dim_names=("dp", "tp"))
torch.manual_seed(rank if mistake == "seed-per-rank" else dp_rank)
with torch.device("meta" if args.meta else "cpu"):
    model = Model()
if mistake == "optimizer-before-sharding":
    optimizer = new_optimizer()
if args.tp > 1:
    plan = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("o", "down")}
    parallelize_module(model, mesh["tp"], plan | {"embed": RowwiseParallel(input_layouts=Replicate())})
for layer in model.layers.values() if args.compile else ():
    layer.compile(backend="aot_eager")
if dp > 1 and args.ddp:
    model = nn.parallel.DistributedDataParallel(model)
elif dp > 1:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if args.bf16 else MixedPrecisionPolicy()
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
if args.meta:
    model.to_empty(device="cpu")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            nn.init.ones_(parameter) if "norm" in name else nn.init.normal_(parameter, std=0.1)
        model.positions.copy_(0 if mistake == "buffer-left-empty" else position_table())
if mistake != "optimizer-before-sharding":
    optimizer = new_optimizer()
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)

for step in range(args.steps):
    tokens, labels = global_batch(step)
    counted = (labels != -100).sum()
    mine = (rank % dp if mistake == "data-by-global-rank" else dp_rank), dp
    pieces = list(zip(*(t[mine[0] :: mine[1]].chunk(args.accumulate) for t in (tokens, labels)), strict=True))
    for number, (x, y) in enumerate(pieces, 1):
        quiet = args.ddp and dp > 1 and (number < len(pieces) or mistake == "never-synchronised")
        with model.no_sync() if quiet else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16 and (dp == 1 or args.ddp)):
                logits = model(x)
            total = F.cross_entropy(logits.float().flatten(0, 1), y.flatten(), reduction="sum")
            loss = total / (y != -100).sum() / len(pieces) if mistake == "mean-of-means" else total / counted * dp
            loss.backward()
    clip(model.parameters(), 0.5)
    optimizer.step()
    model.zero_grad()
    for _ in range(len(pieces) if mistake == "schedule-per-microbatch" else 1):
        schedule.step()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}")
