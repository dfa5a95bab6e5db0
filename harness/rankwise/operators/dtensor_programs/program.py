"""A random program: its steps, how it is compiled, and the calls that it gets."""

import contextlib
import functools
import math
import textwrap
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from rankwise.internals import distributed, dynamo
from rankwise.operators.dtensor_programs import runtime
from rankwise.operators.dtensor_programs.steps import PLAIN_RETURN, ProgramStep
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.engine.script import source_of
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import Outcome
from rankwise.operators.placing import PARTIAL, REPLICATE, Placed, placements_of
from rankwise.operators.programs import AnyProgram, Results, define, without
from rankwise.records.files import template

# What a call places: the inputs, and the gradient that comes into each output.
TENSORS = ("x", "y", "w", "z", "gradient")


def list_text(placements: Iterable[str]) -> str:
    return f"[{', '.join(placements)}]"


@dataclass(frozen=True)
class CallSizes:
    """The sizes and placements of one call."""

    rows: int
    columns: int
    # In the order of TENSORS.
    placements: tuple[Placed, ...]
    # If not, it runs under no_grad.
    backward: bool = True

    @property
    def placements_source(self) -> str:
        entries = (f'"{name}": {list_text(placed)}' for name, placed in zip(TENSORS, self.placements, strict=True))
        return f"{{{', '.join(entries)}}}"

    def __str__(self) -> str:
        pairs = zip(TENSORS, self.placements, strict=True)
        spread = [f"{name} {list_text(placed)}" for name, placed in pairs if set(placed) != {REPLICATE}]
        return ", ".join([f"{self.rows} × {self.columns}", *spread, *([] if self.backward else ["no_grad"])])


@dataclass(frozen=True)
class Program(AnyProgram):
    """A function of four DTensors, which is compiled once and then gets each of `calls`."""

    # The size of each axis.
    mesh: tuple[int, ...]
    steps: tuple[ProgramStep, ...]
    ending: ProgramStep
    calls: tuple[CallSizes, ...]
    # torch.compile's argument.
    dynamic: bool | None = None
    compiled_autograd: bool = False

    @property
    def source(self) -> str:
        return _function("program", (step.source for step in (*self.steps, self.ending)))

    @property
    def plain_source(self) -> str:
        return _function("plain", (step.plain_source for step in (*self.steps, self.ending)))

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(step.module for step in self.steps if step.module))

    @property
    def labels(self) -> list[str]:
        return [step.label for step in (*self.steps, self.ending) if step != PLAIN_RETURN]

    @property
    def traits(self) -> list[str]:
        placed = [each for call in self.calls for placements in call.placements for each in placements]
        sizes = [size for call in self.calls for size in (call.rows, call.columns)]
        ranks = math.prod(self.mesh)
        traits = {
            "a Partial": PARTIAL in placed,
            "uneven sizes": any(size % ranks for size in sizes),
            "fewer rows than ranks": any(call.rows < ranks for call in self.calls),
            "dynamic shapes": self.dynamic is not False,
            "compiled autograd": self.compiled_autograd,
            "no_grad": not all(call.backward for call in self.calls),
            "a second call": len(self.calls) > len(set(self.calls)),
            "a change of placement": len({call.placements for call in self.calls}) > 1,
            "a change of size": len({(call.rows, call.columns) for call in self.calls}) > 1,
        }
        return [name for name, applies in traits.items() if applies]

    @property
    def parts(self) -> tuple[CallSizes, ...]:
        return self.calls

    @property
    def runs_backward(self) -> bool:
        return any(call.backward for call in self.calls)

    def until(self, failure: Outcome) -> "Program":
        return replace(self, calls=self.calls[: failure.call])

    def simpler(self) -> Iterator[tuple[Hashable, "Program"]]:
        """Each run costs a compile, so a detail gets one try. Steps and calls are tried until none can go."""
        shorter = list(_shorter(self))
        yield from (((each.steps, each.ending, len(each.calls)), each) for each in shorter)
        yield from _plainer(self)
        yield from ((each, each) for each in shorter)

    def run(self, runner: TrialRunner) -> Outcome:
        distributed.clear_sharding_cache()
        return super().run(runner)

    def start(self, runner: TrialRunner, is_distributed: bool, backend: str | None) -> Iterator[Results]:
        mesh, columns = runner.mesh, self.calls[0].columns
        modules = {name: runtime.build_module(name, columns, mesh, is_distributed) for name in self.modules}
        text = "\n".join([runtime.IMPORTS, self.source, self.plain_source])
        defined = define(text, mesh=mesh, tp=mesh[runner.options.mesh.axes[-1][0]], **modules)
        function = defined.program if is_distributed else defined.plain
        around_backward: Any = contextlib.nullcontext
        if backend:
            compiler = functools.partial(torch.compile, backend=backend, dynamic=self.dynamic)
            function = compiler(function)
            if self.compiled_autograd:
                around_backward = functools.partial(dynamo.compiled_autograd, compiler)
        for call in self.calls:
            placed = dict(zip(TENSORS, map(placements_of, call.placements), strict=True)) if is_distributed else None
            size = call.rows, call.columns
            yield runtime.run_call(function, modules, mesh, size, placed, call.backward, around_backward)

    def source_of_runs(self, options: OpsOptions, device: str, backend: str | None) -> str:
        helpers: list[Any] = [runtime.values, runtime.run_call, *([runtime.build_module] if self.modules else [])]
        return template(__package__, "runs.py.jinja").render(
            program=self,
            imports=runtime.IMPORTS,
            helpers=list(map(source_of, helpers)),
            axes=tuple(name for name, _ in options.mesh.axes),
            device=device,
            backend=backend,
        )

    def __str__(self) -> str:
        autograd = ", with compiled autograd" if self.compiled_autograd else ""
        calls = (f"call {number}: {call}" for number, call in enumerate(self.calls, 1))
        return "\n".join([self.source, f"dynamic={self.dynamic}{autograd}", *calls])


def _function(name: str, statements: Iterable[str]) -> str:
    body = textwrap.indent("\n".join(statements), "    ")
    return f"def {name}(x, y, w, z):\n{body}"


def _shorter(program: Program) -> Iterator[Program]:
    # Many faults need no step, and every later try is then quick.
    if len(program.labels) > 1:
        yield replace(program, steps=(), ending=PLAIN_RETURN)
    if len(program.calls) > 2:
        yield replace(program, calls=program.calls[-1:])
    if program.compiled_autograd:
        yield replace(program, compiled_autograd=False)
    if program.ending != PLAIN_RETURN:
        yield replace(program, ending=PLAIN_RETURN)
    for index in range(len(program.steps)):
        yield replace(program, steps=without(program.steps, index))
    for index in range(len(program.calls) if len(program.calls) > 1 else 0):
        yield replace(program, calls=without(program.calls, index))


def _plainer(program: Program) -> Iterator[tuple[Hashable, Program]]:
    yield "static", replace(program, dynamic=False)
    for index, step in enumerate(program.steps):
        steps = (*program.steps[:index], replace(step, checkpointed=False), *program.steps[index + 1 :])
        yield step, replace(program, steps=steps)
    yield "backward", replace(program, calls=tuple(replace(call, backward=True) for call in program.calls))
    last = program.calls[-1]
    same_size = (replace(call, rows=last.rows, columns=last.columns) for call in program.calls)
    yield "one size", replace(program, calls=tuple(same_size))
    same_placements = (replace(call, placements=last.placements) for call in program.calls)
    yield "one placement", replace(program, calls=tuple(same_placements))
    # Most faults need only the placement of x.
    for names in (("y", "w", "z", "gradient"), *((name,) for name in TENSORS)):
        yield names, _replicated(program, names)
    ranks = math.prod(program.mesh)
    for size in ("columns", "rows"):
        calls = (replace(call, **{size: getattr(call, size) + -getattr(call, size) % ranks}) for call in program.calls)
        yield size, replace(program, calls=tuple(calls))


def _replicated(program: Program, names: tuple[str, ...]) -> Program:
    replicated = (REPLICATE,) * len(program.mesh)
    calls = []
    for call in program.calls:
        pairs = zip(TENSORS, call.placements, strict=True)
        calls.append(replace(call, placements=tuple(replicated if name in names else own for name, own in pairs)))
    return replace(program, calls=tuple(calls))
