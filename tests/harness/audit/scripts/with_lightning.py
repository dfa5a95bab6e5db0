"""Lightning, which starts its own ranks: python with_lightning.py single|ddp|fsdp2 [MISTAKE]"""

import glob
import os
import sys

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from loopback import serve_store

how, mistake = sys.argv[1], " ".join(sys.argv[2:])
devices = 1 if how == "single" else 2


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))

    def configure_model(self):
        for part in (self.embed, self.body, self.head) if how == "fsdp2" else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        tokens, labels = batch
        loss = F.cross_entropy(self.head(self.body(self.embed(tokens))).mT, labels)
        return loss / devices if mistake == "divided-twice" else loss

    def validation_step(self, batch):
        self.log("spread", self.embed(batch[0]).std(), sync_dist=True)

    def configure_optimizers(self):
        rate = 1e-3 * (devices if mistake == "rate-by-devices" else 1)
        return torch.optim.AdamW(self.parameters(), rate)

    def train_dataloader(self):
        text = torch.randint(64, (4000, 13), generator=torch.Generator().manual_seed(0))
        rows = TensorDataset(text[:, :-1], text[:, 1:])
        return DataLoader(rows, 8 // devices, shuffle=True)

    def val_dataloader(self):
        text = torch.randint(64, (1000, 13), generator=torch.Generator().manual_seed(1))
        return DataLoader(TensorDataset(text), 8)


if devices > 1 and "LOCAL_RANK" not in os.environ:
    store = serve_store(0)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
lightning.seed_everything(0)
strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if how == "fsdp2" else how
lightning.Trainer(
    accelerator="cpu",
    devices=devices,
    strategy="auto" if how == "single" else strategy,
    accumulate_grad_batches=2,
    max_epochs=2,
).fit(Tagger(), ckpt_path=max(glob.glob("lightning_logs/*/checkpoints/*"), default=None))
