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
from rankwise.parity.defaults import validate_recipe
from rankwise.parity.errors import model_code
from rankwise.parity.factory import ModelFactory, PlainOptions
from rankwise.parity.layout import Layout
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.setup import set_up
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.world import World
from rankwise.records.recipe import Recipe

_WARM_UP_PASSES = 2


@dataclass(frozen=True)
class Speed:
    """The timings of one version of the model."""

    # The first pass over the calls, less a warm one.
    start_up_seconds: float
    step_seconds: float
    step_spread: float
    peak_bytes: int


def measure_speed(
    case: Case, recipe: Recipe, device: torch.device, compiles: bool, repeat: int, steps: int, case_recomputes: bool
) -> Speed:
    """Time `repeat` runs of `steps` steps each. A collective."""
    validate_recipe(case, recipe)
    setup = set_up(case, recipe, Scratch(World(Layout.of(recipe), device)), needs_references=False)
    iterations = setup.iterations[: len(setup.calls.calls)]
    run: ModelRun
    if recipe.device and not compiles:
        # A lazy device has no eager mode, so the plain model on the CPU is the one to beat.
        run = ModelFactory(setup).plain_on_all_ranks(PlainOptions())
    else:
        done = replace(setup.facts.done_by_case, recomputes=case_recomputes)
        run = ModelFactory(setup).parallel(done.remainder(recipe), None, compiles)

    def seconds_per_step(count: int) -> float:
        """The mean time of so many steps on the slowest rank. They take the case's calls in turn."""
        calls = [run.prepare(iteration).as_passed for iteration in iterations]
        run.device.synchronize()
        setup.world.barrier()
        start = time.perf_counter()
        with model_code():
            for index in range(count):
                _step(run, calls[index % len(calls)], not recipe.eval)
        run.device.synchronize()
        return max(setup.world.all_gather(time.perf_counter() - start)) / count

    first, *_, warm = (seconds_per_step(len(iterations)) for _ in range(1 + _WARM_UP_PASSES))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    runs = [seconds_per_step(steps) for _ in range(repeat)]
    peak = max(setup.world.all_gather(_peak_memory(device)))
    return Speed(max(first - warm, 0) * len(iterations), statistics.median(runs), max(runs) - min(runs), peak)


def _step(run: ModelRun, call: Call, training: bool) -> None:
    args, kwargs = split_call(call)
    run.model.zero_grad()
    with run.in_contexts(training):
        output = run.model(*args, **kwargs)
        terms = [run.loss(output)] if run.loss else [tensor for _, tensor in tensors(output)]
        if sums := [full_tensor(term.sum()).real for term in terms if term.requires_grad]:
            with run.device.without_autocast():
                sum(sums[1:], sums[0]).backward()
    run.device.finish_step()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
