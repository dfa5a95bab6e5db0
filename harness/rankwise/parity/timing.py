"""Time a recipe's model, compiled or in eager, as a user runs it: with no observers and torch's own settings."""

import resource
import statistics
import sys
import time
from dataclasses import dataclass, replace

import torch

from rankwise.internals.distributed import full_tensor
from rankwise.internals.trees import tensors
from rankwise.parity.case import Call, Case, split_call
from rankwise.parity.defaults import settle
from rankwise.parity.errors import model_code
from rankwise.parity.layout import Layout
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.scratch import Scratch
from rankwise.parity.setup import Setup, Version
from rankwise.parity.world import World
from rankwise.records.recipe import Recipe

_WARM_UP_PASSES = 2


@dataclass(frozen=True)
class Speed:
    # The first pass over the calls, less a warm one.
    start_up_seconds: float
    step_seconds: float
    step_spread: float
    peak_bytes: int


def measure_speed(
    case: Case, recipe: Recipe, device: torch.device, compiles: bool, repeat: int, steps: int, checkpoints_itself: bool
) -> Speed:
    recipe = settle(case, recipe)
    setup = Setup(case, recipe, Scratch(World(Layout.of(recipe), device)), needs_references=False)
    turns = setup.turns[: len(setup.calls.calls)]
    done = replace(setup.done, checkpoints=checkpoints_itself)
    subject: ModelRun
    if (
        recipe.device and not compiles
    ):  # A lazy device has no eager mode, so the plain model on the CPU is the one to beat.
        subject = setup.plain_from(setup.builder.build(), Version())
    else:
        subject = setup.parallel(done.remainder(recipe), None, compiles)

    def seconds_per_step(count: int) -> float:
        """On the slowest rank, over the case's calls in turn."""
        calls = [subject.prepare(turn)[1] for turn in turns]
        subject.device.synchronize()
        setup.world.everyone(None)
        start = time.perf_counter()
        with model_code():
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


def _step(subject: ModelRun, call: Call, training: bool) -> None:
    args, kwargs = split_call(call)
    subject.model.zero_grad()
    with subject.surroundings(training):
        output = subject.model(*args, **kwargs)
        terms = [subject.loss(output)] if subject.loss else [tensor for _, tensor in tensors(output)]
        if sums := [full_tensor(term.sum()).real for term in terms if term.requires_grad]:
            with subject.device.without_autocast():
                sum(sums[1:], sums[0]).backward()
    subject.device.finish_step()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
