"""DDP on one of many data paths, or the same training in one process: data_paths.py PATH [FAULT...]

The paths in HEALTHY can be replayed. Those in UNREPLAYABLE are healthy too, but give a reference other rows.
"""

import os
import random
import sys
import threading

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

path, *faults = sys.argv[1:]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SEED = int(os.environ.get("SEED", 0))
BATCH = 4 if "half-batch" in faults and size > 1 else 8
local = BATCH // size

torch.manual_seed(SEED)
table = torch.randn(96, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x, level=None):
        return self.down(torch.tanh(self.up(x if level is None else x * level)))


class Augmented(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(table)

    def __getitem__(self, index):
        return table[index] + 0.1 * self.noise()


class Locked(Dataset):
    """Its samples cannot be pickled."""

    def __len__(self):
        return len(table)

    def __getitem__(self, index):
        return table[index], threading.Lock()


class Stream(IterableDataset):
    def __init__(self, rows=None):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        mine = table[rank::size][worker.id :: worker.num_workers] if worker else table[rank::size]
        mine = mine[torch.randperm(len(mine))]
        yield from mine.split(self.rows) if self.rows else mine


def epochs(data, rows=local, **options):
    """The usual pair: a DistributedSampler, and `shuffle=True` in one process."""
    sampler = DistributedSampler(data, seed=SEED) if size > 1 else None
    loader = DataLoader(data, rows, sampler=sampler, shuffle=sampler is None, **options)
    for epoch in range(3):
        if sampler:
            sampler.set_epoch(epoch)
        yield from loader


def passes(loader):
    for _ in range(3):
        yield from loader


def drawn(pick):
    return (table[pick()] for _ in range(30))


def repeated_augmentation():
    data = Augmented(lambda: torch.randn(6))
    order = torch.randperm(96, generator=torch.Generator().manual_seed(SEED)).repeat_interleave(3)
    return DataLoader(data, local, sampler=order[rank::size].tolist())


def sliced_global_batch():
    loader = DataLoader(table, BATCH, shuffle=True, generator=torch.Generator().manual_seed(SEED + size))
    return (batch.chunk(size)[rank] for batch in passes(loader))


def padded():
    texts = [table[start : start + 1 + start % 4] for start in range(88)]
    return epochs(texts, collate_fn=lambda some: pad_sequence(some, batch_first=True))


def fetched_ahead():
    """As nanoGPT does, each batch is drawn while the one before is in use."""
    batch = table[torch.randint(96, (local,))]
    for _ in range(30):
        following = table[torch.randint(96, (local,))]
        yield batch
        batch = following


def with_peek():
    next(iter(DataLoader(table, local)))
    return epochs(table)


def own_split():
    part, _ = random_split(table, [80, 16])
    return epochs(part)


HEALTHY = {
    "shuffled": lambda: epochs(table),
    "workers": lambda: epochs(table, num_workers=2),
    "persistent-workers": lambda: epochs(table, num_workers=1, persistent_workers=True),
    "augmented": lambda: epochs(Augmented(lambda: torch.randn(6))),
    "augmented-by-numpy": lambda: epochs(Augmented(lambda: np.random.randn(6).astype("float32")), num_workers=1),
    "unseeded": lambda: epochs(Augmented(lambda: np.random.default_rng().normal(size=6).astype("float32"))),
    "dictionaries": lambda: (batch["x"] for batch in epochs([{"x": row, "name": "a"} for row in table])),
    "duplicates": lambda: epochs(table[:12].repeat(8, 1)),
    "sampler-pads": lambda: epochs(table[:91]),
    "drop-last": lambda: epochs(table[:92], drop_last=True),
    "padded": padded,
    "accumulated": lambda: epochs(table, 2),
    "with-replacement": lambda: passes(DataLoader(table, local, sampler=RandomSampler(table, True, 96 // size))),
    "weighted": lambda: passes(DataLoader(table, local, sampler=WeightedRandomSampler(range(1, 97), 96 // size))),
    "repeated-augmentation": repeated_augmentation,
    "own-shards": lambda: passes(DataLoader(Subset(table, range(rank, 96, size)), local, shuffle=True)),
    "sliced-global-batch": sliced_global_batch,
    "iterable": lambda: passes(DataLoader(Stream(), local)),
    "iterable-with-workers": lambda: passes(DataLoader(Stream(), local, num_workers=2)),
    "batched-by-the-data-set": lambda: passes(DataLoader(Stream(local), batch_size=None)),
    "no-loader": fetched_ahead,
    "diffusion": lambda: epochs(table),
    "diffusion-with-one-seed": lambda: epochs(table),
    "peek": with_peek,
}
UNREPLAYABLE = {
    "numpy-rows": lambda: drawn(lambda: np.random.randint(96, size=local)),
    "numpy-argument": lambda: epochs(table),
    "numpy-target": lambda: epochs(table),
    "python-rows": lambda: drawn(lambda: random.choices(range(96), k=local)),
    "unpicklable": lambda: epochs(Locked(), collate_fn=lambda some: torch.stack([row for row, _ in some])),
    "random-collate": lambda: epochs(table, collate_fn=lambda some: F.dropout(torch.stack(some), 0.2)),
    "coin": lambda: epochs(table),
}
FAULTY = {
    "no-sampler": lambda: passes(DataLoader(table, local, shuffle=True)),
    "own-splits": own_split,
}

model = Net()
if size > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
if "compile" in faults:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(SEED + 1 + (0 if path == "diffusion-with-one-seed" else rank))
generator = np.random.default_rng(rank)
window = local // 2 if path == "accumulated" else 1

for number, x in enumerate((HEALTHY | UNREPLAYABLE | FAULTY)[path](), 1):
    target, level = x.flip(-1), None
    if path.startswith("diffusion"):
        target, level = torch.randn_like(x), torch.rand(len(x), 1)
        x = x + target
    elif path == "numpy-argument":
        level = torch.from_numpy(generator.random((len(x), 1), dtype="float32"))
    elif path == "numpy-target":
        target = target + torch.from_numpy(generator.random(x.shape, dtype="float32"))
    elif path == "coin" and torch.rand(()) < 0.5:
        target = -target
    is_real = x.abs().sum(-1, keepdim=True) > 0
    loss = ((model(x, level) - target).square() * is_real).sum() / len(x) / window
    (loss * (size if "summed" in faults else 1)).backward()
    if number % window == 0:
        optimizer.step()
        optimizer.zero_grad()
