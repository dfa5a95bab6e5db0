"""What both families of random programs share: how one runs, the fault that it shows, and the source of many."""

import functools
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from types import ModuleType
from typing import Any, Self, TypeVar

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from rankwise.judge.rule import FULL, NOISE_MULTIPLE
from rankwise.judge.shard import Key
from rankwise.operators.engine import searches
from rankwise.operators.engine.campaign import Progress
from rankwise.operators.engine.driver import Driver
from rankwise.operators.engine.fault import Fault
from rankwise.operators.engine.reference import PlainResults
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.engine.script import device_of, script_for, source_of
from rankwise.operators.options import PROGRAMS, OpsOptions
from rankwise.operators.outcome import Outcome
from rankwise.operators.placing import place
from rankwise.ranks.pool import Pool
from rankwise.ranks.protocol import Backend
from rankwise.records.findings import TensorKind
from rankwise.records.known_bugs import KnownBug, bug_of_program

T = TypeVar("T")
# By the kind of tensor and its name.
Results = dict[tuple[str, str], torch.Tensor]
# More than float64's rounding leaves of a value that is zero in exact arithmetic. Inputs are of order 1.
NOISE = 1e-10
# Dynamo's reset leaves some memory behind, so ranks are replaced after this many programs.
_PROGRAMS_PER_JOB = 100
_MODULE_NUMBERS = itertools.count()


class AnyProgram(ABC):
    """A trial that is run from its source text, so that its script is the same program."""

    # What the verdict calls one of its parts.
    part = "call"
    # Whether its source reads the lockstep's list of collectives.
    counts_collectives = False

    @property
    @abstractmethod
    def source(self) -> str:
        """The text that the report shows."""

    @property
    @abstractmethod
    def labels(self) -> list[str]:
        """What it consists of."""

    @property
    @abstractmethod
    def traits(self) -> list[str]:
        """What else is unusual about it. Once it is reduced, the labels and these are what its fault needs."""

    @property
    @abstractmethod
    def parts(self) -> Sequence[object]:
        """Its calls or steps, each of which is judged."""

    @abstractmethod
    def until(self, failure: Outcome) -> Self: ...

    @abstractmethod
    def simpler(self) -> Iterator[tuple[Hashable, Self]]: ...

    @abstractmethod
    def start(self, runner: TrialRunner, is_distributed: bool, backend: str | None) -> Iterator[Results]:
        """A new copy of the program, which runs one part for each item."""

    @abstractmethod
    def source_of_runs(self, options: OpsOptions, device: str, backend: str | None) -> str:
        """A script's function `runs(folder, lockstep)`, which returns the plain copy and the distributed one."""

    def apart_from(self, other: Self) -> Self | None:
        """If it holds all of a reduced program: the nearest program that does not."""
        return None

    @property
    def is_compiled(self) -> bool:
        return True

    @property
    def runs_backward(self) -> bool:
        return True

    @property
    def noise(self) -> float:
        return NOISE

    @property
    def size(self) -> tuple[int, ...]:
        return len(self.labels), len(self.parts)

    def run(self, runner: TrialRunner) -> Outcome:
        references = [
            PlainResults.within({key: value.detach().clone() for key, value in _keyed(results).items()}, self.noise)
            for results in self.start(runner, False, None)
        ]

        def launch(backend: str | None) -> Outcome:
            copy = self.start(runner, True, backend)
            for number, reference in enumerate(references, 1):
                if (outcome := runner.judge(lambda: _keyed(next(copy)), reference)).kind != "pass":
                    # Eager has taken the same program, and Dynamo may break the graph where it must.
                    kind = "error" if backend and outcome.kind == "unsupported" else outcome.kind
                    # An exception in the midst of tracing can leave the compiler's state behind.
                    is_spoilt = outcome.needs_new_ranks or bool(backend and outcome.raised_in)
                    where = f"{self.part} {number}"
                    return replace(outcome, kind=kind, where=where, call=number, needs_new_ranks=is_spoilt)
            return Outcome("pass", runner.stage, ran_backward=self.runs_backward)

        eager = launch(None)
        if eager.kind != "pass" or not (self.is_compiled and runner.compiles):
            return eager
        return runner.compiled(functools.partial(launch, runner.options.backend), with_second_launch=True)


def define(source: str, **given: Any) -> ModuleType:
    """Run source in a new module. Dynamo imports a function's module by name, and remembers what it got."""
    module = ModuleType(f"random_program_{next(_MODULE_NUMBERS)}")
    sys.modules[module.__name__] = module
    vars(module).update(given)
    exec(source, vars(module))
    return module


def without(items: tuple[T, ...], index: int) -> tuple[T, ...]:
    return items[:index] + items[index + 1 :]


def _keyed(results: Results) -> dict[Key, torch.Tensor]:
    return {Key(TensorKind(kind), name): value for (kind, name), value in results.items()}


def assert_same(key: object, seen: torch.Tensor, expected: torch.Tensor, tolerance: float, noise: float) -> None:
    assert seen.shape == expected.shape, f"{key} has shape {seen.shape}, not {expected.shape}"
    if isinstance(seen, DTensor):
        if all(type(p) in (Shard, Replicate, Partial) for p in seen.placements):
            own, right = (
                seen.to_local().shape,
                place(expected, seen.device_mesh, list(seen.placements)).to_local().shape,
            )
            assert own == right, f"{key} has a shard of shape {own}, not {right}"
        seen = seen.full_tensor()
    assert seen.dtype == expected.dtype, f"{key} has dtype {seen.dtype}"
    allowed = max(tolerance * expected.norm(), noise * expected.numel() ** 0.5)
    assert (seen - expected).norm() <= allowed, f"{key} is wrong:\n{seen}\nand should be\n{expected}"


_CHECK = """\
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
{runs}

{helpers}
def check(folder, lockstep):
    plain, distributed = runs(folder, lockstep)
    references = [{{key: value.detach().clone() for key, value in results.items()}} for results in plain]
    for expected, seen in zip(references, distributed):
        assert seen.keys() == expected.keys()
        for key in expected:
            assert_same(key, seen[key].detach(), expected[key], {tolerance}, {noise})
        yield
"""


class ProgramFault(Fault[AnyProgram]):
    @property
    def signature(self) -> str:
        """An exception is known by its words and its place, and any other fault by what its program needs."""
        outcome = self.outcome
        launch = " of a second launch" if outcome.in_second_launch else ""
        headline = f"{outcome.kind} in the {outcome.stage} stage{launch}: {outcome.symptom}"
        if outcome.raised_in:
            autograd = " with compiled autograd" if "compiled autograd" in self.trial.traits else ""
            return f"{headline} at {outcome.raised_in}{autograd}"
        return f"{headline} {self._circumstances}"

    @property
    def likely_cause(self) -> Hashable:
        """An error's words and place name its cause. Any other failure must be reduced before it can be told apart."""
        bug = self.known_bug
        return (self.signature, bug and bug.name) if self.outcome.raised_in else self.trial

    @property
    def _circumstances(self) -> str:
        steps = ", ".join(sorted(set(self.trial.labels))) or "any program"
        traits = self.trial.traits
        return f"from {steps}" + (f" with {', '.join(traits)}" if traits else "")

    @property
    def known_bug(self) -> KnownBug | None:
        """A graph that is wrongly reused raises whatever its operators raise, so the circumstances count there too."""
        outcome = self.outcome
        signature = f"{self.signature}, {self._circumstances}" if outcome.raised_in else self.signature
        return bug_of_program(signature, outcome.message, outcome.frames, self.options.backend, version("torch"))

    @property
    def description(self) -> list[str]:
        return [f"smallest of {self.trials}:", *(f"  {line}" for line in str(self.trial).splitlines())]

    @property
    def details(self) -> dict[str, Any]:
        program, bug = self.trial, self.known_bug
        calls = list(map(str, program.parts))
        return {"program": program.source, "steps": program.labels, "known_bug": bug and bug.name, "calls": calls}

    def apart_from(self, cause: Self) -> AnyProgram | None:
        return self.trial.until(self.outcome).apart_from(cause.trial) if self.outcome.is_like(cause.outcome) else None

    def script(self, ranks_backend: Backend) -> str:
        backend = self.options.backend if self.outcome.stage == "compiled" else None
        check = _CHECK.format(
            runs=self.trial.source_of_runs(self.options, device_of(ranks_backend), backend).strip(),
            helpers=f"{source_of(place)}\n{source_of(assert_same)}",
            tolerance=FULL.floor,
            noise=NOISE_MULTIPLE * self.trial.noise,
        )
        needs_lockstep = self.trial.counts_collectives and "collective" in self.outcome.message
        return script_for(self.signature, check, self.outcome, self.options, ranks_backend, needs_lockstep)


@dataclass(frozen=True)
class Programs:
    """Some programs as a source of trials."""

    programs: Sequence[AnyProgram]
    options: OpsOptions

    @property
    def name(self) -> str:
        return PROGRAMS[self.options.family]

    def warm(self, pool: Pool) -> list[str]:
        return [type(self.programs[0]).__module__]

    def run(self, driver: Driver, progress: Progress = lambda text: None) -> tuple[list[Outcome], list[Fault[Any]]]:
        outcomes: list[Outcome] = []

        def tell(done: int) -> None:
            if (number := len(outcomes) + done) % 10 == 0 or number == len(self.programs):
                progress(f"program {number} of {len(self.programs)}")

        # A compile empties DTensor's caches, and filling those takes two thirds of an uncompiled program's time.
        order = sorted(self.programs, key=lambda program: program.is_compiled)
        for start in range(0, len(order), _PROGRAMS_PER_JOB):
            batch = order[start : start + _PROGRAMS_PER_JOB]
            outcomes += driver.complete(functools.partial(searches.run_each, batch), tell)
        found = dict(zip(order, outcomes, strict=True))
        failures = [ProgramFault(self.options, each, found[each]) for each in self.programs if found[each].is_fault]
        return [found[program] for program in self.programs], list(failures)
