"""Time a recipe's model, compiled or in eager, as a user runs it: with no observers and torch's own settings."""

import contextlib
import resource
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import whole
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


@dataclass(frozen=True)
class Speed:
    # The first pass over the calls, less a warm one.
    start_up_seconds: float
    step_seconds: float
    step_spread: float
    peak_bytes: int


def measure_speed(case: Case, recipe: Recipe, device: torch.device, compiles: bool, repeat: int, steps: int) -> Speed:
    recipe = settle(case, recipe)
    setup = Setup(case, recipe, World(recipe.shape, device))
    turns = setup.turns[: len(setup.calls[0])]
    # A lazy device has no eager mode, so there the plain model on the CPU is the one to beat.
    subject = setup.plain() if recipe.device and not compiles else setup.parallel(_Unwatched(recipe, compiles))

    def seconds_per_step(count: int) -> float:
        """On the slowest rank, over the case's calls in turn."""
        calls = [subject.prepare(setup.call(turn, setup.world.data_rank), turn)[1] for turn in turns]
        subject.device.synchronize()
        setup.world.everyone(None)
        start = time.perf_counter()
        for index in range(count):
            _step(subject, calls[index % len(calls)], not recipe.eval)
        subject.device.synchronize()
        return max(setup.world.everyone(time.perf_counter() - start)) / count

    first, *_, warm = (seconds_per_step(len(turns)) for _ in range(1 + _WARM_UP_PASSES))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    runs = [seconds_per_step(steps) for _ in range(repeat)]
    peak = max(setup.world.everyone(_peak_memory(device)))
    return Speed(max(first - warm, 0) * len(turns), statistics.median(runs), max(runs) - min(runs), peak)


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
