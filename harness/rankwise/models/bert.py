"""A BERT-style encoder with keyword inputs and a padding mask."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn.functional import gelu

VOCABULARY, WIDTH, HEAD, HIDDEN, POSITIONS = 50, 32, 8, 48, 64
HEAD_COUNTS = (WIDTH // HEAD,)

TP_PLAN = {
    **{f"layers.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")},
    **{f"layers.*.{name}": RowwiseParallel() for name in ("merge", "down")},
}


class EncoderLayer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.output_norm = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.query, self.key, self.value))
        scores = (q @ k.transpose(-1, -2) * HEAD**-0.5).masked_fill(~keep[:, None, None], -torch.inf)
        mixed = self.dropout(scores.softmax(-1)) @ v
        x = self.attention_norm(x + self.merge(mixed.transpose(1, 2).flatten(2)))
        out: Tensor = self.output_norm(x + self.dropout(self.down(gelu(self.up(x)))))
        return out


class Encoder(nn.Module):
    def __init__(self, layers: int = 2, dropout: float = 0.0) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(EncoderLayer(dropout) for _ in range(layers))
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def forward(self, *, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        x = self.norm(self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device)))
        for layer in self.layers:
            x = layer(x, attention_mask.bool())
        return {"hidden": x, "pooled": self.pooler(x[:, 0]).tanh()}


def batch(rows: int, length: int) -> dict[str, Tensor]:
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
    return {"attention_mask": mask, "input_ids": torch.randint(1, VOCABULARY, (rows, length)) * mask}


def build() -> nn.Module:
    return Encoder()


def inputs() -> list[dict[str, Tensor]]:
    return [batch(3, length) for length in (6, 10, 14)]
