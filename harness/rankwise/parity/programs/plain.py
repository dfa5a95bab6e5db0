"""The plain model: unsharded, never compiled or checkpointed, in the working dtype or in float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from rankwise.capture.live import parameter_names
from rankwise.internals.distributed import own_buffers, plain_name, without_ddp
from rankwise.internals.modes import widen, without_modes
from rankwise.judge.nudge import nudged
from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.table import Table
from rankwise.parity.turns import Turn
from rankwise.records.findings import TensorKind


def widen_all_but_parameters(model: nn.Module) -> None:
    for module in model.modules():
        for store in (own_buffers(module), vars(module)):
            store.update({name: widen(value) for name, value in store.items() if type(value) is torch.Tensor})


@dataclass(eq=False, kw_only=True)
class PlainRun(ModelRun):
    """Its weights are `convert_weight` of the working dtype's. It keeps no gradient: each goes into a table."""

    convert_weight: Callable[[torch.Tensor], torch.Tensor] | None = None
    # The weights before they were converted.
    _working: dict[nn.Parameter, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.convert_weight:
            # Two leads that work from opposite ends each write half of the files that they share.
            for parameter in list(self.model.parameters())[:: -1 if self.calls.data_rank % 2 else 1]:
                self._set(parameter, parameter.data, self.shelf.keep)

    def _set(
        self, parameter: nn.Parameter, working: torch.Tensor, keep: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        if self.convert_weight:
            self._working[parameter] = working
            working = keep(self.convert_weight(working))
        parameter.data = working.to(self.device.where)

    def record(self, turn: Turn, table: Table, weight: float, only_gradients: bool = False) -> None:
        """Put this data rank's results into the table, and add its gradients, times `weight`, to the sums there."""
        names = parameter_names(self.model)
        hand_over = functools.partial(self._hand_over, table, weight, names)
        with contextlib.ExitStack() as hooks:
            for parameter in names if self.shelf.folder else ():
                if parameter.requires_grad:  # So that a large model never holds more than one gradient.
                    hooks.callback(parameter.register_post_accumulate_grad_hook(hand_over).remove)
            shards = self.run(turn)
        for parameter in names:
            hand_over(parameter)
        results = [] if only_gradients else shards
        for shard in (shard for shard in results if shard.key.kind in (TensorKind.OUTPUT, TensorKind.LOSS)):
            table.put(shard)
        # Last layer first: the first wrong gradient is then the one nearest to the fault.
        in_order = [name for name, _ in without_ddp(self.model).named_parameters(remove_duplicate=False)]
        for name in reversed(in_order) if turn.training else ():
            table.declare(Key(TensorKind.GRAD, plain_name(name)))
        for shard in (shard for shard in results if shard.key.kind not in (TensorKind.OUTPUT, TensorKind.LOSS)):
            table.put(shard)

    def _hand_over(
        self, table: Table, weight: float, names: dict[nn.Parameter, list[str]], parameter: nn.Parameter
    ) -> None:
        if (gradient := parameter.grad) is not None:
            # Rounding a large model's float64 gradients halves their files, and is far below any limit of the rule.
            source = self._working.get(parameter, gradient) if self.shelf.folder else gradient
            dtype = torch.promote_types(source.dtype, torch.float32)
            with without_modes():
                table.add([Key(TensorKind.GRAD, name) for name in names[parameter]], gradient.to_dense(), weight, dtype)
            parameter.grad = None

    def _gradients(self) -> list[Shard]:
        return []

    def adopt(self, weights: Mapping[Key, Value]) -> None:
        for parameter, (name, *_) in parameter_names(self.model).items():
            value = weights[Key(TensorKind.WEIGHT, name)]
            assert isinstance(value, torch.Tensor)
            working = self.shelf.copy(value.to(self._working.get(parameter, parameter).dtype))
            self._set(parameter, working, self.shelf.copy)

    @contextlib.contextmanager
    def _nudged_weights(self, turn: Turn) -> Iterator[None]:
        """Into new memory: writing to the mapped weights would pull them all into this process's own."""
        saved, working = {parameter: parameter.data for parameter in self.model.parameters()}, dict(self._working)
        for parameter, data in saved.items():
            moved = nudged(working.get(parameter, data), turn.round, turn.low_precision)
            self._set(parameter, self.shelf.copy(moved), self.shelf.copy)
        yield
        self._working = working
        for parameter, data in saved.items():
            parameter.data = data
