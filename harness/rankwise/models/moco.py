"""A MoCo-style model: a momentum encoder, an all-gather of its keys, and a queue with an int64 pointer."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

FEATURES, WIDTH, QUEUE = 12, 16, 56


def gather_keys(keys: Tensor) -> Tensor:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return keys
    parts = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, keys)
    return torch.cat(parts)


class MoCo(nn.Module):
    momentum_weight: Tensor
    queue: Tensor
    pointer: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2))
        self.register_buffer("momentum_weight", torch.randn(WIDTH, FEATURES) / FEATURES**0.5)
        self.register_buffer("queue", normalize(torch.randn(QUEUE, WIDTH)))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.int64))

    def forward(self, query_view: Tensor, key_view: Tensor) -> Tensor:
        x = self.stem(query_view)
        for block in self.blocks:
            x = block(x)
        queries = normalize(x)
        with torch.no_grad():
            keys = normalize(key_view @ self.momentum_weight.to(x.dtype).T)
        negatives = self.queue.to(x.dtype, copy=True)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ negatives.T], 1) / 0.2
        if self.training:
            self.update_encoder_and_queue(keys)
        return logits

    @torch.no_grad()
    def update_encoder_and_queue(self, keys: Tensor) -> None:
        self.momentum_weight.mul_(0.9).add_(0.1 * self.stem.weight)
        keys = gather_keys(keys)
        start = int(self.pointer)
        rows = (torch.arange(len(keys), device=keys.device) + start) % QUEUE
        self.queue.index_copy_(0, rows, keys.to(self.queue.dtype))
        self.pointer.fill_((start + len(keys)) % QUEUE)


def build() -> nn.Module:
    return MoCo()


def inputs() -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(rows, FEATURES), torch.randn(rows, FEATURES)) for rows in (4, 6, 5)]


def loss(logits: Tensor) -> Tensor:
    return cross_entropy(logits.float(), torch.zeros(len(logits), dtype=torch.int64, device=logits.device))
