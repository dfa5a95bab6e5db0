"""A sequence-parallel model of four billion parameters, for docs/simulate.md. SIZE=small makes it fit real ranks.

Its second batch has a length that eight ranks cannot share evenly. PAD=1 pads every batch to a multiple of 8.
"""

import os

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

IS_SMALL = os.environ.get("SIZE") == "small"
WIDTH, VOCABULARY, LAYERS = (16, 32, 2) if IS_SMALL else (4096, 32_000, 28)
LENGTHS = (64, 59) if IS_SMALL else (8192, 8187)
BY_POSITION = {"output_layouts": Shard(1), "use_local_output": False}
TP_PLAN = {
    "embedding": RowwiseParallel(input_layouts=Replicate(), **BY_POSITION),
    "layers.*.norm": SequenceParallel(),
    "layers.*.expand": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    "layers.*.project": RowwiseParallel(**BY_POSITION),
    "output": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, 4 * WIDTH)
        self.project = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.project(self.expand(self.norm(hidden)).sin())


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.output = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens) * WIDTH**0.5
        for layer in self.layers:
            hidden = layer(hidden)
        return self.output(hidden)


def build() -> nn.Module:
    return Decoder()


def inputs() -> list[Tensor]:
    batches = [torch.randint(VOCABULARY, (1, length)) for length in LENGTHS]
    if os.environ.get("PAD"):
        return [nn.functional.pad(batch, (0, -batch.shape[1] % 8)) for batch in batches]
    return batches
