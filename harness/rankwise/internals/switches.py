"""Switch compile, checkpointing and TF32 off wherever a program uses them, and count what was switched off."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import torch.utils.checkpoint as checkpointing
from torch._dynamo import eval_frame


@dataclass
class CallCounts:
    """How many calls asked to be compiled, and to be recomputed."""

    compiled: int = 0
    checkpointed: int = 0


@contextlib.contextmanager
def compile_off(count: CallCounts) -> Iterator[None]:
    """Run compiled functions in eager, and count those calls."""
    from_stance = eval_frame._callback_from_stance

    def counting(callback: Any) -> Any:
        count.compiled += callback not in (None, False)
        return from_stance(callback)

    with torch.compiler.set_stance("force_eager"), mock.patch.object(eval_frame, "_callback_from_stance", counting):
        yield


@contextlib.contextmanager
def recomputation_off(count: CallCounts) -> Iterator[None]:
    """Run checkpointed functions without recomputation, and count those calls.

    Many libraries bind `checkpoint` at import, so this replaces what each of its two forms looks up when it runs.
    """

    def reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        count.checkpointed += 1
        return function(*args)

    def save_as_usual(frame: Any) -> contextlib.AbstractContextManager[None]:
        count.checkpointed += 1
        return contextlib.nullcontext()

    with (
        mock.patch.object(checkpointing.CheckpointFunction, "apply", reentrant),
        mock.patch.object(checkpointing, "_checkpoint_hook", save_as_usual),
    ):
        yield


@contextlib.contextmanager
def counting_recomputation(count: CallCounts) -> Iterator[None]:
    """Count the same calls as `recomputation_off`, and leave them as they are."""

    def counting(function: Any) -> Any:
        def counted(*args: Any, **kwargs: Any) -> Any:
            count.checkpointed += 1
            return function(*args, **kwargs)

        return counted

    reentrant = checkpointing.CheckpointFunction
    hook = checkpointing._checkpoint_hook
    with (
        mock.patch.object(reentrant, "apply", counting(reentrant.apply)),
        mock.patch.object(hook, "__init__", counting(hook.__init__)),
    ):
        yield


@contextlib.contextmanager
def tf32_off() -> Iterator[None]:
    """Compute float32 in full precision.

    torch has old flags and new ones for this, and raises where they disagree. Only the new can always be read.
    """
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    cudnn = backends.cudnn
    before = {flag: flag.fp32_precision for flag in (matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)}
    with contextlib.ExitStack() as restore:
        for flag, precision in before.items():
            restore.callback(setattr, flag, "fp32_precision", precision)
        if before[matmul] == "tf32":
            was_medium = before[backends.mkldnn.matmul] == "bf16"
            restore.callback(torch.set_float32_matmul_precision, "medium" if was_medium else "high")
            torch.set_float32_matmul_precision("highest")
        if "tf32" in (before[cudnn.conv], before[cudnn.rnn]):
            restore.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def draw_as_eager() -> None:
    """Have Inductor draw eager's random numbers, for as long as the process lives."""
    torch._inductor.config.fallback_random = True
