"""Runs in the script's process: switch things off as the run asks, and note what is in effect."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import nn

from rankwise.audit.exchanges import Exchanges
from rankwise.audit.models import Model, tensor_groups, wrappers_of
from rankwise.audit.rows import Row, rows_of
from rankwise.audit.settings import Settings
from rankwise.internals import distributed, dynamo
from rankwise.internals.modes import HALF_TYPES, NoRandomness, without_modes
from rankwise.internals.switches import CallCounts, compile_off, counting_recomputation, recomputation_off


class Observer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.calls = CallCounts()
        self.graphs: set[dynamo.Graph] = set()
        self.drew = self.low_precision = False
        self.rows: list[Row] = []
        self.exchanges = Exchanges()
        self._hooked: set[nn.Module] = set()
        # While a model's forward runs: the outermost module, the random states before it, and what ends with it.
        self._forward: tuple[nn.Module, list[bytes], contextlib.ExitStack] | None = None
        # These stay in effect for as long as the process lives.
        self._switches = stack = contextlib.ExitStack()
        torch._inductor.config.fallback_random = True
        stack.enter_context(dynamo.watching_graphs(lambda graph: None, lambda graph, _: self.graphs.add(graph)))
        stack.enter_context((counting_recomputation if settings.checkpoints else recomputation_off)(self.calls))
        if not settings.compiles:
            stack.enter_context(compile_off(self.calls))
        stack.enter_context(mock.patch.object(torch.autocast, "__enter__", self._noting(torch.autocast.__enter__)))

    def _noting(self, enter: Any) -> Any:
        @functools.wraps(enter)
        def noting(autocast: Any) -> Any:
            result = enter(autocast)
            if not torch.compiler.is_compiling():
                self.low_precision |= torch.is_autocast_enabled(autocast.device)
            return result

        return noting

    def watch(self, model: Model, first_called: nn.Module | None) -> None:
        """A model that is entered through a part, as a LightningModule is, may never be called itself."""
        self.exchanges.start()
        root = model.module
        inner = first_called is not root and any(first_called is module for module in root.modules())
        for module in dict.fromkeys([root, *([first_called, *root.children()] if inner else [])]):
            if module is not None and module not in self._hooked:
                self._hooked.add(module)
                module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def enter_late(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module in self._hooked:
            self._enter(module, args, kwargs)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self._forward or not torch.is_grad_enabled():
            return
        self.exchanges.look(after_forward=False)
        with without_modes():
            self.rows += rows_of((args, kwargs))
            self._forward = module, _random_states(), contextlib.ExitStack()
        if not self.settings.draws:  # Only in here, since the script may draw its data too.
            self._forward[2].enter_context(NoRandomness())

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._forward or self._forward[0] is not module:
            return
        (_, before, modes), self._forward = self._forward, None
        modes.close()
        self.exchanges.look(after_forward=True)
        self.drew |= _random_states() != before

    def take_rows(self) -> list[Row]:
        rows, self.rows = self.rows, []
        return rows

    def in_effect(self, models: Collection[Model]) -> dict[str, Any]:
        dtypes = {parameter.dtype for model in models for parameter in model.module.parameters()}
        dtypes |= {u.parameters for m in models for u in distributed.fsdp_units(m.module).values() if u.parameters}
        may_use_tf32 = torch.cuda.is_initialized() and (
            torch.backends.cuda.matmul.fp32_precision == "tf32"
            or any("Conv" in type(module).__name__ for model in models for module in model.module.modules())
        )
        return {
            "wrappers": wrappers_of(models),
            "tensor_groups": tensor_groups(models),
            "exchanges_activations": self.exchanges.seen,
            "graphs": len(self.graphs),
            "backends": sorted({graph.backend for graph in self.graphs}),
            "compiled_calls_bypassed": self.calls.compiled,
            "checkpoint_calls": self.calls.checkpointed + sum(graph.checkpointed for graph in self.graphs),
            "drew": self.drew,
            "low_precision": self.low_precision or may_use_tf32 or not dtypes.isdisjoint(HALF_TYPES),
            "torch": str(torch.__version__),
            "group_backend": str(torch.distributed.get_backend()) if torch.distributed.is_initialized() else "",
        }


def _random_states() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]
