"""The script's parameters by name, and the memory that holds their weights and gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.audit.agent.models import Model, find_models, outermost
from rankwise.capture import live
from rankwise.internals import deepspeed, distributed, training
from rankwise.internals.distributed import LocalShard
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import TensorKind


@dataclass(frozen=True, eq=False)
class Parameter:
    """A model's parameter, which has several names if it is tied. Under FSDP1 it may be a flat one."""

    names: tuple[str, ...]
    tensor: torch.Tensor
    model: Model
    # The copy that the optimizer holds in its place, if it has one.
    master: torch.Tensor | None = None

    @property
    def stepped(self) -> torch.Tensor:
        """What an optimizer would hold."""
        return self.tensor if self.master is None else self.master

    @property
    def is_trainable(self) -> bool:
        return self.tensor.requires_grad or self.stepped.grad is not None

    @property
    def has_gradient(self) -> bool:
        return self.tensor.grad is not None or self.stepped.grad is not None

    @property
    def is_tied(self) -> bool:
        return len(self.names) > 1 and not training.is_flat(self.tensor)

    @property
    def whole_bytes(self) -> int:
        """The size of the whole parameter, however it is sharded."""
        if self.model.has_fsdp1 and not isinstance(self.tensor, DTensor):
            return self.tensor.nbytes * dist.get_world_size()
        elements: int = getattr(self.tensor, "ds_numel", self.tensor.numel())
        return elements * (torch.float32 if deepspeed.is_partitioned(self.tensor) else self.stepped.dtype).itemsize


class Parameters:
    """The parameters of all models, trained or not."""

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.all: list[Parameter] = []
        # By the id of what an optimizer would hold.
        self.by_id: dict[int, Parameter] = {}
        self._masters: dict[torch.Tensor, torch.Tensor] = {}

    @property
    def trained_models(self) -> list[Model]:
        return [model for model in self.models if model.is_trained]

    def discover(self, modules: Sequence[nn.Module], optimized: Sequence[torch.Tensor]) -> None:
        roots = outermost(modules)
        for root in roots:
            distributed.reshard(root)
        self._find_masters([parameter for root in roots for parameter in root.parameters()], optimized)
        positions = {id(tensor): position for position, tensor in enumerate(optimized)}
        positions |= {
            id(each): positions[id(master)] for each, master in self._masters.items() if id(master) in positions
        }
        self.models = find_models(roots, positions)
        self.all = [parameter for model in self.models for parameter in self._parameters_of(model)]
        self.by_id = {id(parameter.stepped): parameter for parameter in self.all}

    def _parameters_of(self, model: Model) -> Iterator[Parameter]:
        flat = {tensor: list(map(model.plain, paths)) for tensor, paths in distributed.flat_names(model.root)}
        for tensor, names in model.parameters().items():
            if not tensor.is_meta:
                yield Parameter(tuple(flat.get(tensor, names)), tensor, model, self._masters.get(tensor))

    def _find_masters(self, parameters: Sequence[torch.Tensor], optimized: Sequence[torch.Tensor]) -> None:
        """An optimizer's tensor that is in no module is the master of the first parameter that it rounds to."""
        taken = {*parameters, *self._masters.values()}
        held = {*optimized, *self._masters}
        unheld = [each for each in parameters if each not in held and each.requires_grad]
        for tensor in optimized:
            if tensor in taken:
                continue
            declared = (each for each in unheld if getattr(each, "main_param", None) is tensor)
            candidates = (each for group in (declared, unheld) for each in group if rounds_to(tensor, each))
            if (parameter := next(candidates, None)) is not None:
                self._masters[parameter] = tensor
                unheld = [each for each in unheld if each is not parameter]

    def read(self, parameters: Iterable[Parameter], kind: TensorKind) -> Iterator[tuple[Parameter, list[Shard]]]:
        """This rank's shards of each one's weight or gradient. After changing them, call `write_back`."""
        flat: dict[Model, dict[str, LocalShard | None]] = {}
        for parameter in parameters:
            if parameter.model not in flat:
                flat[parameter.model] = _flat_shards(parameter.model, kind)
            table = flat[parameter.model]
            if parameter.names[0] in table:
                local = {name: table[name] for name in parameter.names}
            else:
                local = dict.fromkeys(parameter.names, _local_shard(parameter, kind))
            yield parameter, [shard for name in local for shard in live.shards_of(Key(kind, name), local[name])]

    def write_back(self, parameter: Parameter, shards: Sequence[Shard]) -> None:
        """Shards are the live memory, except where the model computes on another copy."""
        values = shards[0].values
        is_weight = shards[0].key.kind is TensorKind.WEIGHT
        if deepspeed.is_partitioned(parameter.tensor) and isinstance(values, torch.Tensor):
            (deepspeed.set_weight if is_weight else deepspeed.set_gradient)(parameter.tensor, values)
        elif is_weight and parameter.master is not None:
            local_of(parameter.tensor).copy_(local_of(parameter.master))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's own memory. Changing it does not count as changing the tensor, which autograd may have saved."""
    return distributed.unwrapped(tensor).data


def rounds_to(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    if isinstance(master, DTensor) != isinstance(parameter, DTensor) or master.shape != parameter.shape:
        return False
    own = local_of(parameter)
    return not own.is_meta and torch.equal(local_of(master).to(own.device, own.dtype), own)


def _local_shard(parameter: Parameter, kind: TensorKind) -> LocalShard | None:
    tensor = parameter.stepped
    if deepspeed.is_partitioned(tensor):
        values = deepspeed.weight(tensor) if kind is TensorKind.WEIGHT else deepspeed.gradient(tensor)
    elif kind is TensorKind.WEIGHT:
        values = tensor
    elif isinstance(tensor.grad, DTensor) and isinstance(tensor, DTensor):
        values = distributed.placed_like(tensor.grad, tensor)
    else:
        values = tensor.grad
    return None if values is None else distributed.local_shard(values)


def _flat_shards(model: Model, kind: TensorKind) -> dict[str, LocalShard | None]:
    """The shards that FSDP1 holds in its flat parameters, by name."""
    if not model.has_fsdp1:
        return {}
    return {
        model.plain(path): weight if kind is TensorKind.WEIGHT else gradient
        for paths, weight, gradient in distributed.flat_parameters(model.root)
        for path in paths
    }
