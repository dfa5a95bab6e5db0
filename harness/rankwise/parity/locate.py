"""Find the first module whose output, or whose gradient on the way back, goes wrong."""

import contextlib
import functools
import inspect
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import clear_sharding_cache
from rankwise.internals.dynamo import strict_compiler
from rankwise.parity.capture.evidence import Evidence
from rankwise.parity.capture.taps import Taps
from rankwise.parity.case import Case
from rankwise.parity.engine import Check
from rankwise.parity.errors import is_users
from rankwise.parity.judge.compare import Baseline, compare, findings_in
from rankwise.parity.judge.piece import Key, Piece, Value
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.setup import Setup, Version
from rankwise.parity.stage import ParallelStage
from rankwise.parity.stages import Stages
from rankwise.parity.turns import Turn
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
        likes = [Piece.whole(key, value) for key, value in good.items() if _shape(bad.get(key)) == _shape(value)]
        baseline = Baseline(working, exact, {(like.key, like.box): like for like in likes}, ())
        shares = [baseline.share(Piece.whole(like.key, bad[like.key]), plan.precision) for like in likes]
        wrong = [Key(finding.kind, finding.name) for finding in findings_in(compare([shares], plan.precision))]
        if not any(setup.world.everyone(wrong)):
            evidence = Evidence(plan.recipe, compiles)
            wrong = results(stages.compiled(plan.recipe, evidence) if compiles else stages.parallel(evidence))
    suspect = next(filter(None, setup.world.everyone(_first_wrong(wrong, list(good), plain.model))), None)
    line = _source_line(plain, setup, turns[-1], suspect[0] if suspect else "")
    return suspect and Location(*suspect, line)


def _shape(value: object) -> object:
    return value.shape if isinstance(value, torch.Tensor) else None


def _first_wrong(wrong: list[Key], order: list[Key], model: nn.Module) -> tuple[str, str] | None:
    """The module at fault, and what went wrong there. `order` is that of execution in eager."""
    if not wrong:
        return None
    first = wrong[0]
    if first.kind == "output":
        return (first.name if first in order else ""), "output"
    if first.kind == "gradient":
        # The gradient arriving at this output is wrong, so blame whatever handled it last: the module that ran next,
        # if that took this very output, or else the code around them.
        outputs = [key.name for key in order if key.kind == "output"]
        later = outputs[outputs.index(first.name) + 1 :] if first.name in outputs else []
        parent = first.name.rpartition(".")[0]
        following = next((name for name in later if not first.name.startswith(f"{name}.") and name), None)
        in_sequence = isinstance(model.get_submodule(parent), nn.Sequential)
        if following and in_sequence:
            return following, "backward"
        return first.name, "gradient of the output"
    owner, _, own_name = first.name.rpartition(".")
    return (owner, f"{first.kind} {own_name}") if first.kind in ("grad", "buffer") else ("", str(first))


def _source_line(plain: ModelRun, setup: Setup, turn: Turn, name: str) -> str | None:
    """The module's own forward if the user wrote it; else the user's line that calls it, or that builds the model."""
    module = plain.model.get_submodule(name)
    places: list[tuple[str, int]] = []

    def note_caller(*_: Any) -> None:
        frames = inspect.getouterframes(sys._getframe(), 0)
        places.extend((f.filename, f.lineno) for f in frames if is_users(f.filename) and f.function == "forward")

    module.register_forward_pre_hook(note_caller)
    plain.run(turn)
    for function, position in ((type(module).forward, 0), (setup.case.build, len(places) + 1)):
        with contextlib.suppress(AttributeError):
            code = inspect.unwrap(function).__code__
            if is_users(code.co_filename) or "/transformers/" in code.co_filename:
                places.insert(position, (code.co_filename, code.co_firstlineno))
    return f"{places[0][0]}:{places[0][1]}" if places else None
