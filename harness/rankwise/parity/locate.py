"""Find the first module whose output, or whose gradient on the way back, goes wrong."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from rankwise.capture.blame import blame, sequential_names
from rankwise.capture.source import SourceLines, definition_line
from rankwise.capture.taps import Taps, plain_modules
from rankwise.internals.distributed import clear_sharding_cache
from rankwise.internals.dynamo import strict_compiler
from rankwise.judge.compare import Comparison, compare
from rankwise.judge.shard import Key, Shard, Value
from rankwise.judge.yardstick import Yardstick
from rankwise.parity.case import Case
from rankwise.parity.engine import Check
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.factory import PlainOptions
from rankwise.parity.iterations import Iteration
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.stages import Stages
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Location


def locate(case: Case, recipe: Recipe, device: torch.device, stage: str, iteration: int) -> Location | None:
    """Where a stage goes wrong in an iteration. None if the fault does not show while the modules are tapped."""
    taps = Taps()
    check = Check(replace(case, after_sharding=taps.attach), recipe, device)
    return check.with_stages(functools.partial(_locate, taps, stage == "compiled", iteration))


def _locate(taps: Taps, compiles: bool, last: int, stages: Stages) -> Location | None:
    setup, plan, factory = stages.setup, stages.plan, stages.factory
    iterations = setup.iterations[: last + 1]
    randomness = compiles or not plan.recipe_changes_draws

    def tapped(run: ModelRun) -> dict[Key, Value]:
        """What the taps see in the last iteration."""
        clear_sharding_cache()
        for earlier in iterations[:-1]:
            run.run(earlier)
        return taps.record(functools.partial(run.run, iterations[-1]))

    plain = factory.plain_on_all_ranks(PlainOptions(randomness))
    in_float64 = factory.plain_on_all_ranks(plan.exact_options(randomness))
    taps.attach(plain.model)
    taps.attach(in_float64.model)
    working = tapped(plain)
    exact = tapped(in_float64)
    in_eager = tapped(factory.parallel(plan.recipe, None, compiles=False, randomness=randomness))
    with strict_compiler(setup.scratch.new_folder() / str(setup.world.rank)):
        expected = in_eager if compiles else working
        actual = tapped(factory.parallel(plan.recipe, None, compiles=True)) if compiles else in_eager
        # A rank's part of a sharded activation has no counterpart in the plain model.
        peers = [Shard.whole(key, value) for key, value in expected.items() if _shape(actual.get(key)) == _shape(value)]
        yardstick = Yardstick(working, exact, twin={peer.place: peer for peer in peers}, agrees_with=())
        stats = [yardstick.stats(Shard.whole(peer.key, actual[peer.key]), plan.precision) for peer in peers]
        first_wrong = _first_wrong(compare([stats], plan.precision))
        if not any(setup.world.all_gather(first_wrong)):
            first_wrong = _first_wrong_result(stages, compiles, iterations)

    modules = plain_modules(plain.model)
    own = blame(first_wrong, list(expected), sequential_names(modules)) if first_wrong else None
    location = next(filter(None, setup.world.all_gather(own)), None)
    if location is None:
        return None
    source = SourceLines(modules)
    plain.run(iterations[-1])
    return replace(location, source=source.lines.get(location.module) or definition_line(setup.case.build))


def _first_wrong_result(stages: Stages, compiles: bool, iterations: Sequence[Iteration]) -> Key | None:
    """The first of the model's own results that is wrong, for when all that the taps saw agrees."""
    evidence = Evidence(stages.plan.recipe, compiles)
    stage = stages.compiled(stages.plan.recipe, evidence) if compiles else stages.parallel(evidence)
    comparisons = [stage.run_iteration(iteration, lambda doing: None) for iteration in iterations]
    return _first_wrong(comparisons[-1])


def _first_wrong(comparison: Comparison) -> Key | None:
    return next((key for key, judgement in comparison.items() if not judgement.agrees), None)


def _shape(value: object) -> object:
    return value.shape if isinstance(value, torch.Tensor) else None
