"""Find the first module whose output, or whose gradient on the way back, goes wrong."""

import functools
from dataclasses import replace

import torch

from rankwise.capture.blame import blame, sequential_names
from rankwise.capture.source import SourceLines, definition_line
from rankwise.capture.taps import Taps, plain_modules
from rankwise.internals.distributed import clear_sharding_cache
from rankwise.internals.dynamo import strict_compiler
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.case import Case
from rankwise.parity.engine import Check
from rankwise.parity.evidence import Evidence
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.setup import Version
from rankwise.parity.stage import ParallelStage
from rankwise.parity.stages import Stages
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Location


def locate(case: Case, recipe: Recipe, device: torch.device, stage: str, turn: int) -> Location | None:
    """None if the fault does not show while the modules are observed. The taps go on last, after any TP hooks."""
    taps = Taps()
    check = Check(replace(case, after_sharding=taps.attach), recipe, device)
    return check.guarded(functools.partial(_locate, taps, stage == "compiled", turn))


def _locate(taps: Taps, compiles: bool, last: int, stages: Stages) -> Location | None:
    setup, plan = stages.setup, stages.plan
    turns, draws = setup.turns[: last + 1], compiles or not plan.recipe_changes_draws

    def tapped(run: ModelRun) -> dict[Key, Value]:
        clear_sharding_cache()
        return [taps.record(functools.partial(run.run, turn)) for turn in turns][-1]

    def results(stage: ParallelStage) -> list[Key]:
        comparisons = [stage.judge(turn, lambda doing: None) for turn in turns]
        return [Key(finding.kind, finding.name) for finding in findings_in(comparisons[-1])]

    plain, wide = (setup.plain_from(setup.builder.build(), version) for version in (Version(draws), plan.exact(draws)))
    for reference in (plain, wide):
        taps.attach(reference.model)
    working = good = tapped(plain)
    exact, bad = tapped(wide), tapped(setup.parallel(plan.recipe, None, compiles=False, draws=draws))
    with strict_compiler(setup.scratch.new_folder() / str(setup.world.rank)):
        if compiles:
            good, bad = bad, tapped(setup.parallel(plan.recipe, None, compiles=True))
        # A rank's part of a sharded activation has no counterpart in the plain model.
        likes = [Shard.whole(key, value) for key, value in good.items() if _shape(bad.get(key)) == _shape(value)]
        baseline = Baseline(working, exact, {like.place: like for like in likes}, ())
        shares = [baseline.stats(Shard.whole(like.key, bad[like.key]), plan.precision) for like in likes]
        wrong = [Key(finding.kind, finding.name) for finding in findings_in(compare([shares], plan.precision))]
        if not any(setup.world.everyone(wrong)):
            evidence = Evidence(plan.recipe, compiles)
            wrong = results(stages.compiled(plan.recipe, evidence) if compiles else stages.parallel(evidence))
    modules = plain_modules(plain.model)
    own = blame(wrong[0], list(good), sequential_names(modules)) if wrong else None
    location = next(filter(None, setup.world.everyone(own)), None)
    source = SourceLines(modules)
    plain.run(turns[-1])
    if location is None:
        return None
    return replace(location, source=source.lines.get(location.module) or definition_line(setup.case.build))


def _shape(value: object) -> object:
    return value.shape if isinstance(value, torch.Tensor) else None
