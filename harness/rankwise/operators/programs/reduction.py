"""Searches that name one program after another to be run. They import no torch."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from rankwise.operators.outcome import Outcome
from rankwise.operators.programs.program import REPLICATE, TENSORS, Program
from rankwise.operators.programs.steps import PLAIN_RETURN

T = TypeVar("T")


class Search(Protocol):
    """The outcomes alone decide its course, so the ranks and the controller can each follow it on a copy."""

    @property
    def candidate(self) -> Program | None:
        """The program to run next, or None at the end."""

    def record(self, outcome: Outcome) -> None:
        """Take the candidate's outcome."""


class SingleRun:
    """The search that runs one program once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outcome: Outcome | None = None

    @property
    def candidate(self) -> Program | None:
        return None if self.outcome else self.program

    def record(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Reduction:
    """The search for the simplest program that fails as a given one does."""

    def __init__(self, program: Program, outcome: Outcome) -> None:
        self.original = program
        self.best = _until_the_failure(program, outcome)
        self.outcome = outcome
        self._refused_programs: set[Program] = set()
        self._refused_details: set[Hashable] = set()

    @property
    def candidate(self) -> Program | None:
        return self._next()[1]

    def record(self, outcome: Outcome) -> None:
        detail, program = self._next()
        assert program
        if outcome.is_like(self.outcome):
            self.best = _until_the_failure(program, outcome)
            self.outcome = outcome
        elif detail:
            self._refused_details.add(detail)
        else:
            self._refused_programs.add(program)

    def _next(self) -> tuple[Hashable, Program | None]:
        """Each run costs a compile, so a detail gets one try. Steps and calls are tried until none can go."""
        shorter = (program for program in _shorter(self.best) if program not in self._refused_programs)
        if not self._refused_details and (program := next(shorter, None)):
            return None, program
        for detail, plainer in _plainer(self.best):
            if plainer != self.best and detail not in self._refused_details:
                return detail, plainer
        return None, next(shorter, None)


def _until_the_failure(program: Program, outcome: Outcome) -> Program:
    return replace(program, calls=program.calls[: outcome.call])


def _without(items: tuple[T, ...], index: int) -> tuple[T, ...]:
    return items[:index] + items[index + 1 :]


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
        yield replace(program, steps=_without(program.steps, index))
    for index in range(len(program.calls) if len(program.calls) > 1 else 0):
        yield replace(program, calls=_without(program.calls, index))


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
