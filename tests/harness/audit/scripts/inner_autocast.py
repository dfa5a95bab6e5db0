"""As accelerate and Trainer (--bf16 --torch_compile) do it: autocast around forward, and compile around that."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    *[m for _ in range(2) for m in (nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))]
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = model

    def forward(self, x):
        return F.silu(self.body(x).bfloat16() * 1.1) + 0.1


net = Net()
inside = sys.argv[1] == "inside"
if inside:
    net.forward = torch.autocast("cpu", torch.bfloat16)(net.forward)
run = torch.compile(net, backend="aot_eager_decomp_partition")
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
for step in range(50):
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(step))
    with torch.autocast("cpu", torch.bfloat16) if not inside else torch.enable_grad():
        y = run(x)
    F.mse_loss(y.float(), x).backward()
    optimizer.step()
    optimizer.zero_grad()
