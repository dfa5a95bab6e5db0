"""Read a model's parameters and gradients where they lie: in plain tensors, in DTensors, or in FSDP1's flat shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals import distributed
from rankwise.internals.distributed import LocalShard, plain_name
from rankwise.judge.shard import Key, Misshapen, Shard
from rankwise.records.findings import TensorKind


@dataclass(frozen=True, eq=False)
class LocalParameter:
    """This rank's part of one parameter. It has several names if it is tied."""

    names: tuple[str, ...]
    weight: LocalShard
    gradient: LocalShard | None


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Each parameter's names in the plain model."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in distributed.without_ddp(model).named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def parameter_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Each parameter's whole shape by its plain name: a DTensor's global one, and FSDP1's before flattening."""
    model = distributed.without_ddp(model)
    named = ((name, each) for name, each in model.named_parameters(remove_duplicate=False) if "_flat_param" not in name)
    shapes = {plain_name(name): () if nn.parameter.is_lazy(each) else tuple(each.shape) for name, each in named}
    flat = distributed.flat_parameters(model)
    return shapes | {plain_name(name): weight.shape for names, weight, _ in flat for name in names}


def local_parameters(model: nn.Module) -> list[LocalParameter]:
    """This rank's part of every parameter. A collective, if a gradient is still a partial sum."""
    model = distributed.without_ddp(model)
    flat = distributed.flat_parameters(model)
    parameters = [LocalParameter(tuple(map(plain_name, names)), weight, gradient) for names, weight, gradient in flat]
    taken = {name for each in parameters for name in each.names}
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if plain_name(name) not in taken and not name.endswith("_flat_param"):
            names.setdefault(parameter, []).append(plain_name(name))
    for parameter, own in names.items():
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
            gradient = distributed.placed_like(gradient, parameter)
        local_gradient = None if gradient is None else distributed.local_shard(gradient)
        parameters.append(LocalParameter(tuple(own), distributed.local_shard(parameter), local_gradient))
    return parameters


def weights(parameters: list[LocalParameter]) -> list[Shard]:
    named = ((name, parameter.weight) for parameter in parameters for name in parameter.names)
    return [shard for name, local in named for shard in shards_of(Key(TensorKind.WEIGHT, name), local)]


def gradients(parameters: list[LocalParameter]) -> list[Shard]:
    named = ((name, parameter.gradient) for parameter in parameters for name in parameter.names)
    return [shard for name, local in named for shard in shards_of(Key(TensorKind.GRAD, name), local)]


def shards_of(key: Key, local: LocalShard | None) -> list[Shard]:
    """The shards in a local tensor: one, or several for a run of FSDP1's flat parameter. An empty one counts too."""
    if local is None:
        return [Shard(key, None)]
    if local.flat_start is None:
        if local.values.shape != local.extent:
            return [Shard(key, Misshapen(tuple(local.values.shape), local.extent))]
        return [Shard(key, local.values, local.shape, local.offset)]
    shards = []
    done = 0
    for start, extent in boxes_of_range(local.extent, local.flat_start, local.flat_start + local.values.numel()):
        offset = tuple(outer + inner for outer, inner in zip(local.offset, start, strict=True))
        shards.append(Shard(key, local.values[done : done + math.prod(extent)].view(extent), local.shape, offset))
        done += math.prod(extent)
    if shards or not local.shape:
        return shards
    return [Shard(key, local.values.view((0,) * len(local.shape)), local.shape, local.offset)]


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and extents of the boxes that hold, in order, these elements of a flattened tensor."""
    if not shape and start < stop:
        yield (), ()
        return
    size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, size)
        if rows := 0 if column else (stop - start) // size:
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * size
        else:
            end = min(stop - row * size, size)
            for offset, extent in boxes_of_range(shape[1:], column, end):
                yield (row, *offset), (1, *extent)
            start = row * size + end


def buffers(model: nn.Module) -> list[Shard]:
    named = distributed.without_ddp(model).named_buffers(remove_duplicate=False)
    return [
        Shard.whole(Key(TensorKind.BUFFER, plain_name(name)), distributed.snapshot(buffer)) for name, buffer in named
    ]


def ties(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of each parameter that has several."""
    return [tuple(names) for names in parameter_names(model).values() if len(names) > 1]
