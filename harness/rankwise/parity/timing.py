"""Time a recipe's compiled model against the same recipe in eager, with no observers in the way."""

import contextlib
import resource
import statistics
import sys
import time
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import forget_sharding_decisions, whole
from rankwise.internals.dynamo import strict_compiler
from rankwise.internals.trees import tensors
from rankwise.parity.case import Call, Case, split_call
from rankwise.parity.engine import settle
from rankwise.parity.setup import Setup
from rankwise.parity.subject import Subject
from rankwise.parity.watch import Watch
from rankwise.parity.world import World
from rankwise.records.recipe import Recipe

_WARM_UP_PASSES = 2


class _Unwatched(Watch):
    def __init__(self, recipe: Recipe, compiles: bool) -> None:
        super().__init__(recipe, False)
        self.backend = recipe.backend if compiles else None

    def see_block(self, name: str, block: nn.Module, inside_unit: bool) -> None:
        pass

    def count_recomputation(self, block: nn.Module) -> None:
        pass

    def compiled_unit(self, name: str, unit: Any) -> Any:
        return unit


def measure_speed(case: Case, recipe: Recipe, device: torch.device, repeat: int, iterations: int) -> dict[str, float]:
    recipe = settle(case, recipe)
    setup = Setup(case, recipe, World(recipe.shape, device))
    turns = setup.turns[: len(setup.calls[0])]

    def seconds_per_step(subject: Subject, count: int) -> float:
        """On the slowest rank, over the case's calls in turn."""
        calls = [subject.prepare(setup.call(turn, setup.world.data_rank), turn)[1] for turn in turns]
        setup.world.everyone(None)
        start = time.perf_counter()
        for index in range(count):
            _step(subject, calls[index % len(calls)], not recipe.eval)
        subject.device.synchronize()
        return max(setup.world.everyone(time.perf_counter() - start)) / count

    figures: dict[str, float] = {}
    for name in ("eager", "compiled"):
        forget_sharding_decisions()
        with strict_compiler():
            subject = setup.parallel(_Unwatched(recipe, name == "compiled"))
            first, *_, warm = (seconds_per_step(subject, len(turns)) for _ in range(1 + _WARM_UP_PASSES))
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            runs = [seconds_per_step(subject, iterations) for _ in range(repeat)]
        figures |= {f"{name}_step_seconds": statistics.median(runs), f"{name}_step_spread": max(runs) - min(runs)}
        del subject
    return figures | {
        "compile_seconds": max(first - warm, 0) * len(turns),
        "speedup": figures["eager_step_seconds"] / figures["compiled_step_seconds"],
        "peak_memory_bytes": max(setup.world.everyone(_peak_memory(device))),
    }


def _step(subject: Subject, call: Call, training: bool) -> None:
    args, kwargs = split_call(call)
    subject.model.zero_grad()
    with contextlib.ExitStack() as stack:
        for context in subject.contexts:
            stack.enter_context(context())
        stack.enter_context(torch.set_grad_enabled(training))
        output = subject.model(*args, **kwargs)
        terms = [subject.loss(output)] if subject.loss else [tensor for _, tensor in tensors(output)]
        if sums := [whole(term.sum()).real for term in terms if term.requires_grad]:
            sum(sums[1:], sums[0]).backward()
    subject.device.finish_step()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
