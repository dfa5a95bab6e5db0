"""The plain model: unsharded, never compiled or recomputed, in the working dtype or in float64."""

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
from rankwise.parity.iterations import Iteration
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.storage.table import TensorTable
from rankwise.records.findings import TensorKind

_FROM_FORWARD = (TensorKind.OUTPUT, TensorKind.LOSS)


def widen_all_but_parameters(model: nn.Module) -> None:
    """Turn the buffers and the plain tensor attributes into float64."""
    for module in model.modules():
        for store in (own_buffers(module), vars(module)):
            store.update({name: widen(value) for name, value in store.items() if type(value) is torch.Tensor})


@dataclass(eq=False, kw_only=True)
class PlainRun(ModelRun):
    """A run of the plain model. It keeps no gradient: each goes straight into a table."""

    counts_writes = True

    # Makes this version's weight from the one in the working dtype.
    convert_weight: Callable[[torch.Tensor], torch.Tensor] | None = None
    # The weights before they were converted.
    _working: dict[nn.Parameter, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.convert_weight:
            parameters = list(self.model.parameters())
            # Two batch owners that work from opposite ends each write half of the files that they share.
            for parameter in reversed(parameters) if self.calls.data_rank % 2 else parameters:
                self._set_weight(parameter, parameter.data, self.spill.share)

    def _set_weight(
        self, parameter: nn.Parameter, working: torch.Tensor, store_weight: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        if self.convert_weight:
            self._working[parameter] = working
            working = store_weight(self.convert_weight(working))
        parameter.data = working.to(self.device.torch_device)

    def record(self, iteration: Iteration, table: TensorTable, weight: float, only_gradients: bool = False) -> None:
        """Put this data rank's results into the table, and add its gradients, times `weight`, to the sums there."""
        names = parameter_names(self.model)
        add_gradient = functools.partial(self._add_gradient, table, weight, names)
        with contextlib.ExitStack() as hooks:
            for parameter in names:
                if self.spill.folder and parameter.requires_grad:  # A large model holds one gradient at a time.
                    hooks.callback(parameter.register_post_accumulate_grad_hook(add_gradient).remove)
            shards = self.run(iteration)
        for parameter in names:
            add_gradient(parameter)
        if only_gradients:
            shards = []
        # The table's order is that of a verdict's findings: the outputs, then the gradients from the last layer back.
        # The first wrong tensor is then the one nearest to the fault.
        for shard in shards:
            if shard.key.kind in _FROM_FORWARD:
                table.put(shard)
        if iteration.training:
            for name, _ in reversed(list(without_ddp(self.model).named_parameters(remove_duplicate=False))):
                table.declare(Key(TensorKind.GRAD, plain_name(name)))
        for shard in shards:
            if shard.key.kind not in _FROM_FORWARD:
                table.put(shard)

    def _add_gradient(
        self, table: TensorTable, weight: float, names: dict[nn.Parameter, list[str]], parameter: nn.Parameter
    ) -> None:
        if (gradient := parameter.grad) is not None:
            # Rounding a large model's float64 gradients halves their files, and is far below any limit of the rule.
            source = self._working.get(parameter, gradient) if self.spill.folder else gradient
            dtype = torch.promote_types(source.dtype, torch.float32)
            with without_modes():
                table.add([Key(TensorKind.GRAD, name) for name in names[parameter]], gradient.to_dense(), weight, dtype)
            parameter.grad = None

    def _gradients(self) -> list[Shard]:
        return []

    def _unexpected(self, changed: list[Key]) -> list[Shard]:
        return []

    def load_weights(self, weights: Mapping[Key, Value]) -> None:
        for parameter, (name, *_) in parameter_names(self.model).items():
            value = weights[Key(TensorKind.WEIGHT, name)]
            assert isinstance(value, torch.Tensor)
            working = self.spill.copy(value.to(self._working.get(parameter, parameter).dtype))
            self._set_weight(parameter, working, self.spill.copy)

    @contextlib.contextmanager
    def _nudged_weights(self, iteration: Iteration) -> Iterator[None]:
        """Use nudged copies within the block. Writing to the mapped weights would pull them all into memory."""
        saved = {parameter: parameter.data for parameter in self.model.parameters()}
        working = dict(self._working)
        for parameter, data in saved.items():
            moved = nudged(working.get(parameter, data), iteration.round, iteration.low_precision)
            self._set_weight(parameter, self.spill.copy(moved), self.spill.copy)
        yield
        self._working = working
        for parameter, data in saved.items():
            parameter.data = data
