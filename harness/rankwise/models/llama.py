"""A Llama-style decoder: RMSNorm, rotary grouped-query attention, SwiGLU and a tied head."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn.functional import scaled_dot_product_attention, silu

VOCABULARY, WIDTH, HEAD, QUERY_HEADS, KEY_HEADS, HIDDEN = 48, 32, 8, 4, 2, 40
HEAD_COUNTS = (QUERY_HEADS, KEY_HEADS)

TP_PLAN = {
    "embed": RowwiseParallel(input_layouts=Replicate()),
    "layers.*.attention.w[qkv]": ColwiseParallel(),
    "layers.*.attention.wo": RowwiseParallel(),
    "layers.*.feed_forward.w[13]": ColwiseParallel(),
    "layers.*.feed_forward.w2": RowwiseParallel(),
    "head": ColwiseParallel(output_layouts=Replicate()),
}


def rotate(x: Tensor) -> Tensor:
    frequencies = 100.0 ** -(torch.arange(0, HEAD, 2, device=x.device).float() / HEAD)
    angles = torch.arange(x.shape[-2], device=x.device).float()[:, None] * frequencies
    even, odd = x.float().chunk(2, dim=-1)
    rotated = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
    return torch.cat(rotated, -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq = nn.Linear(WIDTH, QUERY_HEADS * HEAD, bias=False)
        self.wk, self.wv = (nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False) for _ in range(2))
        self.wo = nn.Linear(QUERY_HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        out: Tensor = self.wo(mixed.transpose(1, 2).flatten(2))
        return out


class SwiGLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.w2 = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w2(silu(self.w1(x)) * self.w3(x))
        return out


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.attention = Attention()
        self.feed_forward_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.feed_forward = SwiGLU()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        out: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return out


class Decoder(nn.Module):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        # The product also waits for the embedding's collective, which a compiled block may not do correctly.
        x = self.embed(tokens) * WIDTH**0.5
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
