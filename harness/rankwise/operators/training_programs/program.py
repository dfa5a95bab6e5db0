"""A random training program: its features, its steps, and its source text."""

import functools
import itertools
import math
import textwrap
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch.distributed.fsdp import FSDPModule

from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import Outcome
from rankwise.operators.programs import NOISE, AnyProgram, Results, define, without
from rankwise.operators.training_programs.features import FEATURES, STEP_KINDS, Chosen, has_units
from rankwise.records.files import template

_KINDS = {kind.name: kind for kind in STEP_KINDS}
PLAIN = {feature: values[0].name for feature, values in FEATURES.items()}
_SECOND_PLAINEST = {feature: values[1].name for feature, values in FEATURES.items()}
# Mixed precision computes in float32, beside weights in float64. It takes the same paths as bfloat16 beside float32,
# and hides far less. This is about ten of float32's rounding errors, in values of order 1.
_NOISE_IN_MIXED_PRECISION = 1e-6
# The methods of FSDP that not every torch has, by what needs them.
_NEWER_METHODS = {"experts=routed": "set_reduce_scatter_unused_params", "forward-raises": "reset_iter_state"}
_template = functools.cache(functools.partial(template, __package__))


@dataclass(frozen=True)
class AxisSizes:
    """How many ranks each axis has."""

    dp_replicate: int
    dp_shard: int
    tp: int

    def __str__(self) -> str:
        return ", ".join(f"{axis}={size}" for axis, size in vars(self).items() if size > 1)


def axes_in_use(chosen: Chosen) -> tuple[bool, bool, bool]:
    data = chosen["data"]
    return data in ("hsdp", "ddp", "replicate"), data in ("fsdp", "hsdp"), chosen["tp"] != "none"


def layouts(chosen: Chosen, world_size: int) -> list[AxisSizes]:
    """Each way to spread the ranks over the axes that the features use."""
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    sizes = itertools.product(*(divisors if is_used else [1] for is_used in axes_in_use(chosen)))
    return [AxisSizes(*each) for each in sizes if math.prod(each) == world_size]


@dataclass(frozen=True)
class TrainingStep:
    """What happens before one optimizer step. `a` and `b` are the rows and the lengths of two batches."""

    kind: str
    a: tuple[int, int] = (3, 2)
    b: tuple[int, int] = (3, 2)

    def __str__(self) -> str:
        return _KINDS[self.kind].code.format(a=str(self.a)[1:-1], b=str(self.b)[1:-1])


@dataclass(frozen=True)
class TrainingProgram(AnyProgram):
    # Those that do not have their plain value.
    features: tuple[tuple[str, str], ...]
    layout: AxisSizes
    steps: tuple[TrainingStep, ...]

    part = "step"
    counts_collectives = True

    @property
    def chosen(self) -> dict[str, str]:
        return PLAIN | dict(self.features)

    @property
    def world_size(self) -> int:
        return math.prod(vars(self.layout).values())

    @property
    def is_legal(self) -> bool:
        chosen = self.chosen
        values = (value for feature, name in chosen.items() for value in FEATURES[feature] if value.name == name)
        if self.layout not in layouts(chosen, self.world_size):
            return False
        return all(each.need(chosen) for each in (*values, *(_KINDS[step.kind] for step in self.steps)))

    @property
    def is_compiled(self) -> bool:
        return self.chosen["compile"] != "none"

    @property
    def noise(self) -> float:
        return NOISE if self.chosen["precision"] == "full" else _NOISE_IN_MIXED_PRECISION

    @property
    def labels(self) -> list[str]:
        kinds = (step.kind for step in self.steps if step.kind != "ordinary")
        return [*(f"{feature}={value}" for feature, value in self.features), *kinds]

    @property
    def traits(self) -> list[str]:
        used = [
            size for size, is_used in zip(vars(self.layout).values(), axes_in_use(self.chosen), strict=True) if is_used
        ]
        traits = {
            "an axis of one rank": 1 in used,
            "a later step": len(self.steps) > 1,
            "a change of size": len({size for step in self.steps for size in (step.a, step.b)}) > 1,
        }
        return [name for name, applies in traits.items() if applies]

    @property
    def parts(self) -> tuple[TrainingStep, ...]:
        return self.steps

    @property
    def source(self) -> str:
        body = "\n".join(f"{step}\nyield from t.update()" for step in self.steps)
        if self.chosen["loss"].startswith("parallel"):
            body = f"with loss_parallel():\n{textwrap.indent(body, '    ')}"
        return f"def train(t):\n{textwrap.indent(body, '    ')}"

    def __str__(self) -> str:
        chosen = {"data": self.chosen["data"]} | dict(self.features)
        features = ", ".join(f"{feature}={value}" for feature, value in chosen.items())
        return f"{features}, on {self.layout}\n{self.source}"

    def until(self, failure: Outcome) -> "TrainingProgram":
        return replace(self, steps=self.steps[: failure.call])

    def simpler(self) -> Iterator[tuple[Hashable, "TrainingProgram"]]:
        """Each change gets one try, and what is left at the end another: a feature may have needed one that is gone."""
        changes = [(name, program) for name, program in self._changes() if program.is_legal]
        yield from changes
        yield from ((program, program) for _, program in changes)

    def apart_from(self, other: "TrainingProgram") -> "TrainingProgram | None":
        def holds(program: TrainingProgram) -> bool:
            any_value = (f"{feature}={_SECOND_PLAINEST[feature]}" for feature, _ in program.features)
            return {*program.labels, *any_value}.issuperset(other.labels)

        lacking = [each for _, each in self._changes() if each.is_legal and not holds(each)]
        return max(lacking, key=lambda each: each.size, default=None) if holds(self) else None

    def _changes(self) -> Iterator[tuple[Hashable, "TrainingProgram"]]:
        for index, step in enumerate(self.steps):
            if len(self.steps) > 1:
                yield step, replace(self, steps=without(self.steps, index))
            steps = (*self.steps[:index], replace(step, kind="ordinary"), *self.steps[index + 1 :])
            yield step.kind, replace(self, steps=steps)
        # Most features play no part in a fault, so several go at once first.
        names = [feature for feature, _ in reversed(self.features)]
        for count in (4, 1):
            for start in range(0, len(names), count):
                yield tuple(names[start : start + count]), self._without(names[start : start + count])
        # A fault that takes any container, say, is then one cause.
        for feature, value in self.features:
            features = tuple((each, _SECOND_PLAINEST[each] if each == feature else own) for each, own in self.features)
            yield (feature, value), replace(self, features=features)
        yield "one size", replace(self, steps=tuple(TrainingStep(step.kind) for step in self.steps))

    def _without(self, names: list[str]) -> "TrainingProgram":
        program = replace(self, features=tuple(pair for pair in self.features if pair[0] not in names))
        possible = layouts(program.chosen, self.world_size)
        return program if self.layout in possible or not possible else replace(program, layout=possible[0])

    def run(self, runner: TrialRunner) -> Outcome:
        for label, method in _NEWER_METHODS.items():
            if label in self.labels and has_units(self.chosen) and not hasattr(FSDPModule, method):
                return Outcome("unsupported", message=f"this torch has no FSDPModule.{method}")
        outcome = super().run(runner)
        # Only what torch supports is drawn, so it may decline none of it.
        return replace(outcome, kind="error") if outcome.kind == "unsupported" and outcome.raised_in else outcome

    def start(self, runner: TrialRunner, is_distributed: bool, backend: str | None) -> Iterator[Results]:
        device = runner.device.type
        defined = define(self._text(device))
        if not is_distributed:
            yield from defined.train(defined.Training())
            return
        making_meshes = self._rendered("meshes.py.jinja", device)
        meshes = runner.once(making_meshes, lambda: define(making_meshes).make_meshes())
        compiler = backend and functools.partial(torch.compile, backend=backend)
        yield from defined.train(defined.Training(meshes, runner.lockstep, compiler))

    def source_of_runs(self, options: OpsOptions, device: str, backend: str | None) -> str:
        compiler = backend and f'functools.partial(torch.compile, backend="{backend}")'
        distributed = f"Training(make_meshes(), lockstep, {compiler})"
        runs = f"def runs(folder, lockstep):\n    return train(Training()), train({distributed})"
        return "\n".join([self._text(device), self._rendered("meshes.py.jinja", device), runs])

    def _text(self, device: str) -> str:
        return "\n".join(
            [self._rendered(name, device) for name in ("model.py.jinja", "training.py.jinja")] + [self.source, ""]
        )

    def _rendered(self, name: str, device: str) -> str:
        chosen, kinds = self.chosen, {step.kind for step in self.steps}
        derived = {"device": device, "layout": self.layout, "kinds": kinds, "has_units": has_units(chosen)}
        return _template(name).render(chosen | derived)
