"""Healthy DeepSpeed training on the CPU; the argument is the ZeRO stage. Needs deepspeed and DS_ACCELERATOR=cpu."""

import os
import sys

import deepspeed
import torch

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
batches = torch.randn(5, 8, 8)
settings = {"train_micro_batch_size_per_gpu": 8 // size, "gradient_clipping": 0.0}
settings["zero_optimization"] = {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
engine = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters(), lr=0.01), config=settings)[0]
for batch in batches:
    x = batch.chunk(size)[rank]
    engine.backward((engine(x) - x.flip(1)).square().mean())
    engine.step()
with torch.no_grad():
    print("final loss", (engine(batches[0]) - batches[0].flip(1)).square().mean().item())
