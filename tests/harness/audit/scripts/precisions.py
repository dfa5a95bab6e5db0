"""One process, and healthy unless `wrong` is named.

Arguments: master, megatron, oom, int8, scaler, fused, fp16, micro.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

modes = set(sys.argv[1:])
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(16, 64), nn.Linear(64, 16), nn.LayerNorm(16)
        if "int8" in modes:
            self.table = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
        self.calls = 0

    def block(self, x):
        return self.b(F.silu(self.a(x)))

    def forward(self, x):
        x = x.to(self.a.weight.dtype)
        y = checkpoint(self.block, x, use_reentrant=False) if "oom" in modes else self.block(x)
        # Stands for a GPU that holds the activations only if they are recomputed.
        if "oom" in modes and y.grad_fn._raw_saved_mat1.unpack_hook is None:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.96 GiB")
        return self.norm(y.to(self.norm.weight.dtype))


model = Model()
masters = None
if modes & {"master", "megatron"}:
    model.a.bfloat16(), model.b.bfloat16()
    if "master" in modes:
        model.bfloat16()
    # As in Megatron, the copies need no gradient, and float32 parameters are their own masters.
    masters = {
        p: p.detach().clone().float().requires_grad_("master" in modes)
        for p in model.parameters()
        if p.dtype == torch.bfloat16
    }
held = [masters.get(p, p) if masters else p for p in model.parameters()]
optimizer = torch.optim.AdamW(held, lr=1e-2, fused="fused" in modes)
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in modes)
run = torch.compile(model) if "compile" in modes else model
for step in range(50):
    g = torch.Generator().manual_seed(step)
    rows = 8 + step * ("compile" in modes)
    x, t = torch.randn(rows, 16, generator=g), torch.randn(rows, 16, generator=g)
    loss = 0
    for xs, ts in zip(*(v.chunk(8 if "micro" in modes else 1) for v in (x, t)), strict=True):
        with torch.autocast("cpu", torch.float16, enabled="fp16" in modes):
            out = run(xs)
        loss = F.mse_loss(out.float(), ts) * (4 if "large" in modes else 1)
        scaler.scale(loss).backward()
    if "micro" in modes:  # As DDP does: each rank's own mean, and then the mean over ranks.
        for p in model.parameters():
            p.grad /= 8
    for p, m in (masters or {}).items():
        m.grad = p.grad.float() * (1000 * torch.randn(p.shape) if "wrong" in modes else 1)
        if "megatron" in modes:
            p.grad = None
    scaler.step(optimizer)
    scaler.update()
    if "say" in modes and step < 8:
        print(step, scaler.get_scale())
    with torch.no_grad():
        for p, m in (masters or {}).items():
            p.copy_(m)
    model.zero_grad()
