"""Find the models that a script trains. The first module that it calls may be a teacher, or only a part of one."""

import functools
import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.capture import live
from rankwise.capture.live import LocalParameter
from rankwise.internals import distributed
from rankwise.internals.distributed import plain_name
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import TensorKind

_TENSOR_AXES = ("tp", "tensor", "tensor_parallel", "model", "mp")


@dataclass(frozen=True, eq=False)
class Model:
    module: nn.Module
    # Empty, unless an earlier model has parameters of the same names.
    prefix: str

    @functools.cached_property
    def _parts_under_ddp(self) -> list[str]:
        parts = distributed.without_ddp(self.module).named_modules()
        return [plain_name(path) for path, part in parts if isinstance(part, nn.parallel.DistributedDataParallel)]

    def _name(self, name: str) -> str:
        for path in self._parts_under_ddp:
            if name.startswith(f"{path}.module."):
                return f"{self.prefix}{path}.{name.removeprefix(f'{path}.module.')}"
        return self.prefix + name

    def held(self) -> list[LocalParameter]:
        return [replace(h, names=tuple(map(self._name, h.names))) for h in live.local_parameters(self.module)]

    def buffers(self) -> list[Shard]:
        return [
            replace(piece, key=Key(TensorKind.BUFFER, self._name(piece.key.name)))
            for piece in live.buffers(self.module)
        ]

    def names(self) -> dict[int, list[str]]:
        """By the id of what an optimizer would hold: a parameter, or one of FSDP1's flat ones."""
        plain = live.parameter_names(self.module)
        names = {id(parameter): [self._name(name) for name in own] for parameter, own in plain.items()}
        for flat, own in distributed.flat_names(distributed.without_ddp(self.module)):
            names[id(flat)] = [self._name(plain_name(name)) for name in own]
        return names


def _outermost_modules() -> list[nn.Module]:
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and "_modules" in vars(thing)]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner and not isinstance(module, torch.fx.GraphModule)]


def find_models(optimized: Sequence[torch.Tensor], known: Sequence[Model]) -> list[Model]:
    """`known`, and the outermost modules with other parameters that are optimized or have a gradient."""
    order = {id(parameter): number for number, parameter in enumerate(optimized)}
    covered = {id(parameter) for model in known for parameter in model.module.parameters()}

    def trained(module: nn.Module) -> set[int]:
        return {id(p) for p in module.parameters() if id(p) in order or p.grad is not None} - covered

    chosen = []
    for module in sorted(_outermost_modules(), key=lambda m: (-len(trained(m)), -len(list(m.modules())))):
        if own := trained(module):
            chosen.append((min(order.get(each, len(order)) for each in own), module))
            covered |= own
    models = list(known)
    for _, module in sorted(chosen, key=lambda pair: pair[0]):
        taken = {name for model in models for names in model.names().values() for name in names}
        clashes = any(taken.intersection(names) for names in Model(module, "").names().values())
        models.append(Model(module, f"model{len(models) + 1}." if clashes else ""))
    return models


def wrappers_of(models: Collection[Model]) -> list[str]:
    found = {distributed.data_parallelism_in(model.module) for model in models}
    if tensor_groups(models):
        found.add("tp")
    return sorted(name.upper() for name in found if name)


def tensor_groups(models: Collection[Model]) -> list[list[int]]:
    """The ranks with which this one shares a tensor-parallel axis, and so should share its data."""
    groups = set()
    for model in models:
        for mesh in {p.device_mesh for p in model.module.parameters() if isinstance(p, DTensor)}:
            for axis, name in enumerate(mesh.mesh_dim_names or ("",)):
                is_only_use = not name and mesh.ndim == 1 and not distributed.fsdp_units(model.module)
                if mesh.size(axis) > 1 and (name.lower() in _TENSOR_AXES or is_only_use):
                    groups.add(tuple(dist.get_process_group_ranks(mesh.get_group(axis))))
    return sorted(map(list, groups))
