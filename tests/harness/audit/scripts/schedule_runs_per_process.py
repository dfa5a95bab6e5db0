"""accelerate steps a prepared scheduler once per process, so the cosine ends halfway (diffusers 3954)."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import get_cosine_schedule_with_warmup

FIXED = "--fixed" in sys.argv
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
world = accelerator.num_processes
set_seed(0)
features = torch.randn(128, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
loader = DataLoader(data, batch_size=16 // world, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
stretch = world if FIXED else 1
schedule = get_cosine_schedule_with_warmup(optimizer, 4 * stretch, 24 * stretch)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

rates = []
for _ in range(3):
    for x, y in loader:
        rates.append(round(optimizer.param_groups[0]["lr"], 5))
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
accelerator.print(f"RESULT every fourth rate {rates[::4]}")
accelerator.end_training()
