"""What a call changes in place: its inputs, such as a key-value cache, and parameters that need no gradient."""

from collections.abc import Collection, Iterable

import torch
from torch import nn

from rankwise.capture.live import parameter_names
from rankwise.internals import distributed
from rankwise.internals.autograd import writes_so_far
from rankwise.judge.checksum import checksum
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import TensorKind

Inputs = Iterable[tuple[str, torch.Tensor]]


def input_key(name: str) -> Key:
    return Key(TensorKind.WRITTEN, f"input {name}")


def writable(model: nn.Module, inputs: Inputs) -> dict[Key, torch.Tensor]:
    tensors = {input_key(name): tensor for name, tensor in inputs}
    frozen = ((names[0], each) for each, names in parameter_names(model).items() if not each.requires_grad)
    tensors |= {Key(TensorKind.WRITTEN, f"parameter {name}"): each for name, each in frozen}
    return {
        key: each for key, each in tensors.items() if not nn.parameter.is_lazy(each) and "_flat_param" not in key.name
    }


def marks(tensors: dict[Key, torch.Tensor], counts_writes: bool) -> dict[Key, object]:
    """Marks that differ once a tensor has changed. With `counts_writes`, a write of the same values counts too."""
    local = {key: distributed.unwrapped(each.detach()) for key, each in tensors.items() if each.layout == torch.strided}
    return {key: (checksum(each), counts_writes and writes_so_far(tensors[key])) for key, each in local.items()}


def values(model: nn.Module, inputs: Inputs, keys: Collection[Key]) -> list[Shard]:
    """A collective, if the model is sharded."""
    if not keys:
        return []
    with distributed.fsdp1_gathered(model):
        found = writable(model, inputs)
        return [Shard.whole(key, distributed.snapshot(tensor)) for key, tensor in found.items() if key in keys]
