"""All that the agent replaces in torch as soon as a process imports it, before the script can bind any of it.

| what | for |
|---|---|
| `nn.Module.__init__`, `__setstate__` | the order in which modules are made |
| `nn.Module.compile` | calls of such a module, whose hooks are compiled with it |
| `Optimizer.__init__`, `zero_grad`; `GradScaler.step` | the steps |
| the autograd engine's entry | the backwards |
| `DataLoader`, its iterators and `BatchSampler` | rows, and shorter epochs |
| `torch.rand` and its relatives | rows without a loader |
| `scaled_dot_product_attention` | randomness off |
| `DistributedDataParallel.register_comm_hook` | compression and local SGD |

The `Recorder` adds what is of use only in a process that trains: hooks on optimizers and models, and the patches of
`probes/features.py`, `overrides/switches.py` and `deepspeed.py`. `process.py` wraps the ways in which Python exits.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.draws import Draws
from rankwise.audit.agent.loaders import Loaders
from rankwise.audit.agent.overrides.epochs import Epochs
from rankwise.audit.agent.overrides.switches import attention_dropout_off, watch_comm_hooks
from rankwise.audit.agent.process import Process
from rankwise.audit.trace.messages import Progress, messages
from rankwise.audit.trace.spec import Feature
from rankwise.internals.patching import wrap

if TYPE_CHECKING:
    from rankwise.audit.agent.recorder import Recorder

# A script may run a few backwards before it makes its optimizer, to warm up or to find a batch size.
_MAX_BACKWARDS_WITHOUT_OPTIMIZER = 50
_MAX_BACKWARDS_WITHOUT_STEP = 5000


def install(process: Process) -> None:
    context = Context(process)
    _note_modules(context)
    Loaders(context, Epochs(context)).install()
    Draws(context).install()
    watch_comm_hooks(context)
    if Feature.RANDOMNESS in context.spec.disable:
        attention_dropout_off()
    _Training(context).install()


def _note_modules(context: Context) -> None:
    def made(original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        context.note_module(module)

    wrap(nn.Module, "__init__", made)
    wrap(nn.Module, "__setstate__", made)  # A deep copy comes by here.


class _Training:
    """It makes the recorder with the first optimizer, so a launcher or a loader's worker never loads it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.process = context.process
        self._backwards_at_last_step = (0, 0)

    def install(self) -> None:
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(nn.Module, "compile", self._compile_module)
        # Dynamo knows `backward` and `grad` by their identity, so they must stay themselves.
        wrap(torch.autograd, "_engine_run_backward", self._backward)

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from rankwise.audit.agent.recorder import Recorder

        return Recorder(self.context)

    def _make_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self.process.own_work():
            self.process.update(has_optimizer=True)
            self.recorder.see_optimizer(optimizer)

    def _compile_module(self, original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        reference = weakref.ref(module)

        def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self.process.progress.has_optimizer or (called := reference()) is None:
                return compiled(*args, **kwargs)
            return self.recorder.call_compiled(compiled, called, args, kwargs)

        wrap(module, "_compiled_call_impl", call)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler traces backward too, and reentrant recomputation runs one backward inside another.
        if self.context.is_tracing() or self.context.in_backward or _is_loader_worker():
            return original(tensors, *args, **kwargs)
        with self.process.own_work():
            self.process.update(backwards=self.process.progress.backwards + 1)
            self._stop_if_no_step_comes()
        if not self.process.progress.has_optimizer:
            return original(tensors, *args, **kwargs)
        with self.recorder.around_backward(tensors, reaches_parameters=kwargs.get("accumulate_grad", True)):
            return original(tensors, *args, **kwargs)

    def _stop_if_no_step_comes(self) -> None:
        progress = self.process.progress
        if progress.steps != self._backwards_at_last_step[0]:
            self._backwards_at_last_step = progress.steps, progress.backwards
        backwards = progress.backwards - self._backwards_at_last_step[1]
        if backwards == _MAX_BACKWARDS_WITHOUT_OPTIMIZER and not progress.has_optimizer:
            others = messages(self.context.run, Progress).values()
            if not any(each.has_optimizer for each in others):
                self._refuse(f"ran backward {backwards} times and made no torch optimizer")
        elif backwards == _MAX_BACKWARDS_WITHOUT_STEP:
            self._refuse(f"ran backward {backwards} times with no optimizer step")

    def _refuse(self, what: str) -> None:
        self.process.refuse(f"the script {what}, so it was stopped; audit follows the steps of a torch.optim.Optimizer")


def _is_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
