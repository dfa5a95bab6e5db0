"""A Llama-style decoder: RMSNorm, rotary grouped-query attention, SwiGLU and a tied head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn.functional import scaled_dot_product_attention, silu


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    head: int
    query_heads: int
    key_heads: int
    hidden: int
    is_tied: bool = False


SMALL = Sizes(48, 32, 8, 4, 2, 40, is_tied=True)
# With 32 and 126 layers. They are for simulations.
OF_8B, OF_405B = Sizes(128_256, 4096, 128, 32, 8, 14_336), Sizes(128_256, 16_384, 128, 128, 8, 53_248)
VOCABULARY, HEAD_COUNTS = SMALL.vocabulary, (SMALL.query_heads, SMALL.key_heads)

TP_PLAN = {
    "embed": RowwiseParallel(input_layouts=Replicate()),
    "layers.*.attention.w[qkv]": ColwiseParallel(),
    "layers.*.attention.wo": RowwiseParallel(),
    "layers.*.feed_forward.w[13]": ColwiseParallel(),
    "layers.*.feed_forward.w2": RowwiseParallel(),
    "head": ColwiseParallel(output_layouts=Replicate()),
}


def rotate(x: Tensor, head: int) -> Tensor:
    frequencies = 100.0 ** -(torch.arange(0, head, 2, device=x.device).float() / head)
    angles = torch.arange(x.shape[-2], device=x.device).float()[:, None] * frequencies
    even, odd = x.float().chunk(2, dim=-1)
    rotated = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
    return torch.cat(rotated, -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = sizes.head
        self.wq = nn.Linear(sizes.width, sizes.query_heads * sizes.head, bias=False)
        self.wk, self.wv = (nn.Linear(sizes.width, sizes.key_heads * sizes.head, bias=False) for _ in range(2))
        self.wo = nn.Linear(sizes.query_heads * sizes.head, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = rotate(q, self.head), rotate(k, self.head)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out: Tensor = self.wo(mixed.transpose(1, 2).flatten(2))
        return out


class SwiGLU(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(sizes.width, sizes.hidden, bias=False) for _ in range(2))
        self.w2 = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w2(silu(self.w1(x)) * self.w3(x))
        return out


class DecoderLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(sizes.width, eps=1e-6)
        self.attention = Attention(sizes)
        self.feed_forward_norm = nn.RMSNorm(sizes.width, eps=1e-6)
        self.feed_forward = SwiGLU(sizes)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        out: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return out


class Decoder(nn.Module):
    def __init__(self, layers: int = 2, sizes: Sizes = SMALL) -> None:
        super().__init__()
        self.embed = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(DecoderLayer(sizes) for _ in range(layers))
        self.norm = nn.RMSNorm(sizes.width, eps=1e-6)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.scale = sizes.width**0.5
        if sizes.is_tied:
            self.embed.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        # The product also waits for the embedding's collective, which a compiled block may not do correctly.
        x = self.embed(tokens) * self.scale
        for layer in self.layers:
            x = layer(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


def build() -> nn.Module:
    return Decoder()


def inputs() -> list[Tensor]:
    return [torch.randint(VOCABULARY, (3, length)) for length in (6, 10, 14)]


def parallelize(model: Decoder, mesh: DeviceMesh) -> nn.Module:
    model.embed.weight = model.head.weight  # Sharding each end of a tie undoes it.
    return model
