"""Switch off what the run's spec disables."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from rankwise.audit.agent.context import Context
from rankwise.audit.runs import Feature, Rerun
from rankwise.internals import caches

# The modules of torch's communication hooks that approximate the gradient, and of those that leave it unsynchronised.
COMPRESSING_HOOKS = ("powerSGD_hook", "quantization_hooks")
LOCAL_SGD_HOOKS = ("post_localSGD_hook",)
_DROPOUT_POSITION = 4


def attention_without_dropout(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """A fused kernel saves `dropout_p` for backward above the dispatcher, where a dispatch mode cannot change it."""
    if len(args) > _DROPOUT_POSITION:
        return original(*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :], **kwargs)
    return original(*args, **kwargs | {"dropout_p": 0.0})


def register_comm_hook(context: Context, original: Callable[..., None], model: Any, state: Any, hook: Any) -> None:
    """Note one of DDP's communication hooks, and leave out a compressing one if the spec says so."""
    module = getattr(hook, "__module__", "").rpartition(".")[2]
    context.comm_hooks.add(module)
    if not (module in COMPRESSING_HOOKS and Feature.COMPRESSION in context.spec.disable):
        original(model, state, hook)


def use_own_graph_cache(context: Context) -> None:
    """Compile into the run's own cache, so that it is cold or warm on purpose, and the user's stays as it is."""
    own = context.run.graphs / str(context.rank)
    if context.spec.is_second_launch and isinstance(context.spec, Rerun):
        first = context.run.graphs_of(context.spec.follows)
        caches.fill_for_second_launch(own, first / own.name, sorted(first.iterdir()))
    caches.use_graph_caches_in(own, with_inductors=False)


class Switches:
    """Switches compile, recomputation and TF32 off for the rest of the process's life. This imports the compiler."""

    def __init__(self, disable: frozenset[Feature]) -> None:
        from rankwise.internals import switches

        self.calls = switches.CallCounts()
        self.tf32_was_on = False
        self._stack = contextlib.ExitStack()
        switches.draw_as_eager()
        recomputation = switches.recomputation_off if Feature.RECOMPUTE in disable else switches.counting_recomputation
        self._stack.enter_context(recomputation(self.calls))
        if Feature.COMPILE in disable:
            self._stack.enter_context(switches.compile_off(self.calls))

    def keep_tf32_off(self) -> None:
        """TF32's noise would hide a small fault. cuDNN has it on by default, and a script may set it at any time."""
        from rankwise.internals.switches import tf32_off

        backends: Any = torch.backends
        flags = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        if torch.cuda.is_initialized() and any(flag.fp32_precision == "tf32" for flag in flags):
            self._stack.enter_context(tf32_off())
            self.tf32_was_on = True
