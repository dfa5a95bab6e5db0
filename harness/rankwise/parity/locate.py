"""Find the first module whose output, or whose gradient on the way back, goes wrong."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals.distributed import forget_sharding_decisions, snapshot
from rankwise.internals.dynamo import strict_compiler
from rankwise.parity.case import Case
from rankwise.parity.compare import compare
from rankwise.parity.engine import settle
from rankwise.parity.errors import is_users
from rankwise.parity.observation import Key, Observation, Turn
from rankwise.parity.rule import Level
from rankwise.parity.setup import Setup
from rankwise.parity.subject import Subject
from rankwise.parity.watch import Watch
from rankwise.parity.world import World
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Location

# What the taps saw in the current run, in order: (module number, direction) -> value.
_seen: dict[tuple[int, str], torch.Tensor] = {}


# An operator of its own is opaque to the compiler, so it runs in compiled code exactly where it was put.
@torch.library.custom_op("rankwise::tap", mutates_args=())
def _tap(value: torch.Tensor, number: int, direction: str) -> torch.Tensor:
    if (number, direction) not in _seen:  # Recomputation comes by again.
        _seen[number, direction] = snapshot(value)
    return value.clone()


_tap.register_fake(lambda value, number, direction: torch.empty_like(value))
_tap.register_autograd(
    lambda ctx, gradient: (_tap(gradient, ctx.number, "gradient"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "number", inputs[1]),
)


def _tapping(number: int) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        if not isinstance(first, torch.Tensor) or isinstance(first, DTensor) or not first.is_floating_point():
            return output
        tapped = _tap(first, number, "output")
        return (tapped, *output[1:]) if type(output) is tuple else tapped

    return hook


class _Tapped:
    """A case whose modules report their outputs and gradients. The taps go on last, after any TP hooks."""

    def __init__(self, case: Case) -> None:
        self.names = [name for name, _ in case.new_model().named_modules()]
        self.case = case

    def attach(self, model: nn.Module) -> nn.Module:
        for name, module in model.named_modules():
            if name in self.names:
                module.register_forward_hook(_tapping(self.names.index(name)))
        return model

    def parallel_case(self) -> Case:
        return replace(self.case, after_sharding=self.attach)

    def run(self, subject: Subject, setup: Setup, turns: list[Turn]) -> tuple[Observation, Observation]:
        forget_sharding_decisions()
        for turn in turns:
            _seen.clear()
            observed = subject.run(setup.call(turn, setup.world.data_rank), turn, setup.world.data_rank)
        return {Key(direction, self.names[number]): value for (number, direction), value in _seen.items()}, observed


def locate(case: Case, recipe: Recipe, device: torch.device, stage: str, turn: int) -> Location | None:
    """None if the fault does not show while the modules are observed."""
    recipe = settle(case, recipe)
    tapped = _Tapped(case)
    setup = Setup(tapped.parallel_case(), recipe, World(recipe.shape, device))
    setup.probe()
    turns, draws = setup.turns[: turn + 1], stage == "compiled" or setup.world.tp == 1
    plain, exact = setup.plain(True, draws), setup.exact(True, draws)
    for reference in (plain, exact):
        tapped.attach(reference.model)
    eager = good = tapped.run(plain, setup, turns)
    truth = eager if setup.traits.draws else tapped.run(exact, setup, turns)
    bad = tapped.run(setup.parallel(Watch(recipe, False), draws), setup, turns)
    if stage == "compiled":
        with strict_compiler():
            good, bad = bad, tapped.run(setup.parallel(Watch(recipe, True)), setup, turns)

    wrong: list[Key] = []
    for seen, like, working, wide in zip(bad, good, eager, truth, strict=True):
        # A rank's part of a sharded activation has no counterpart in the plain model.
        like = {k: v for k, v in like.items() if k.kind == "grad" or _shape(seen.get(k)) == _shape(v)}
        comparison = compare([{key: seen.get(key) for key in like}], [[like]], [working], [wide], setup.precision)
        wrong += [key for key, judged in comparison.items() if judged.measure.level > Level.AGREES]
    suspect = next(filter(None, setup.world.everyone(_first_wrong(wrong, list(good[0]), plain.model))), None)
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


def _source_line(plain: Subject, setup: Setup, turn: Turn, name: str) -> str | None:
    """The module's own forward if the user wrote it; else the user's line that calls it, or that builds the model."""
    module = plain.model.get_submodule(name)
    places: list[tuple[str, int]] = []

    def note_caller(*_: Any) -> None:
        frames = inspect.getouterframes(sys._getframe(), 0)
        places.extend((f.filename, f.lineno) for f in frames if is_users(f.filename) and f.function == "forward")

    module.register_forward_pre_hook(note_caller)
    plain.run(setup.call(turn, setup.world.data_rank), turn, setup.world.data_rank)
    for function, position in ((type(module).forward, 0), (setup.case.build, len(places) + 1)):
        with contextlib.suppress(AttributeError):
            code = inspect.unwrap(function).__code__
            if is_users(code.co_filename) or "/transformers/" in code.co_filename:
                places.insert(position, (code.co_filename, code.co_firstlineno))
    return f"{places[0][0]}:{places[0][1]}" if places else None
