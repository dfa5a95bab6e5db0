"""Rotary attention whose blocks take float32 positions, which FSDP casts to bfloat16 (pytorch/torchtitan#2881)."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


def rotated(x, positions):
    angles = positions.float()[:, None] * 100 ** -torch.linspace(0, 1, WIDTH // 2)
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, positions):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.out(
            F.scaled_dot_product_attention(rotated(q, positions), rotated(k, positions), v, is_causal=True)
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, WIDTH), nn.Linear(WIDTH, 30)
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, tokens, start):
        x, positions = self.embed(tokens), torch.arange(start, start + tokens.shape[1], dtype=torch.float32)
        for layer in self.layers:
            x = layer(x, positions)
        return self.head(x)


def build():
    return Model()


def inputs():
    return [(torch.randint(30, (2, 24)), 4000) for _ in range(2)]
