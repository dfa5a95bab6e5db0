"""Draw a program from a seed. A seed means the same program under every version of torch."""

import math
import random
import re
from dataclasses import replace

from rankwise.operators.dtensor_programs.program import (
    TENSORS,
    CallSizes,
    Program,
    list_text,
)
from rankwise.operators.dtensor_programs.steps import FAMILIES, PLAIN_RETURN, RETURNS, ProgramStep
from rankwise.operators.placing import COLUMNS, PARTIAL, REPLICATE, ROWS, Placed

_CALLS = 3


def generate(seed: int, number: int, mesh: tuple[int, ...]) -> Program:
    """The program with this number, which does not depend on how many others are drawn."""
    return _Generator(random.Random(f"{seed}/{number}"), mesh).program()


def filled(step: ProgramStep, mesh: tuple[int, ...], chance: random.Random) -> ProgramStep:
    """The step with its fields filled in for this mesh."""
    others = [REPLICATE] * (len(mesh) - 1)
    fields = {
        "n": str(mesh[-1]),
        "replicated": list_text([*others, REPLICATE]),
        "first_rows": list_text([ROWS, *others]),
        "last_rows": list_text([*others, ROWS]),
        "last_columns": list_text([*others, COLUMNS]),
        "last_partial": list_text([*others, PARTIAL]),
    }

    def value(field: re.Match[str]) -> str:
        if field[1] == "any":
            return list_text(chance.choices((REPLICATE, ROWS, COLUMNS), k=len(mesh)))
        if field[1] == "strides":
            return chance.choice(("", ".t().contiguous().t()"))
        return fields[field[1]]

    code = re.sub(r"\{(\w+)\}", value, step.code)
    return replace(step, code=code, plain=step.plain and re.sub(r"\{(\w+)\}", value, step.plain))


class _Generator:
    def __init__(self, chance: random.Random, mesh: tuple[int, ...]) -> None:
        self.chance = chance
        self.mesh = mesh
        self.ranks = math.prod(mesh)

    def program(self) -> Program:
        chance = self.chance
        (length,) = chance.choices((1, 2, 3, 4), (2, 4, 3, 1))
        steps = tuple(self._step() for _ in range(length))
        ending = self._one_of(RETURNS) if chance.random() < 0.4 else PLAIN_RETURN
        fixed_columns = any(step.fixed_columns for step in steps)
        placements = tuple(self._placements(name) for name in TENSORS)
        calls = [CallSizes(self._rows(), self._columns(fixed_columns), placements)]
        while len(calls) < _CALLS:
            if (call := self._changed(calls[-1], fixed_columns)) != calls[-1]:
                calls.append(call)
        dynamic = chance.choice((None, None, False, True))
        # torch does not support FSDP under compiled autograd.
        compiled_autograd = chance.random() < 0.1 and not any("fsdp" in step.name for step in steps)
        return Program(self.mesh, steps, ending, tuple(calls), dynamic, compiled_autograd)

    def _step(self) -> ProgramStep:
        (family,) = self.chance.choices(list(FAMILIES), list(FAMILIES.values()))
        step = self._one_of(family)
        checkpointed = step.is_pure and self.chance.random() < 0.12
        return replace(step, checkpointed=checkpointed)

    def _one_of(self, family: tuple[ProgramStep, ...]) -> ProgramStep:
        weights = [step.weight if step.least_axes <= len(self.mesh) else 0 for step in family]
        return filled(self.chance.choices(family, weights)[0], self.mesh, self.chance)

    def _placements(self, name: str) -> Placed:
        partial = 0 if name == "z" else 2  # DTensor declines most changes to a Partial in place.
        return tuple(self.chance.choices((REPLICATE, ROWS, COLUMNS, PARTIAL), (3, 3, 2, partial), k=len(self.mesh)))

    def _rows(self) -> int:
        """Even, uneven, or so few that some shards are empty."""
        even = self.ranks * self.chance.randint(1, 6)
        uneven = even + self.chance.randrange(1, self.ranks)
        too_few = self.chance.randrange(1, self.ranks)
        return self.chance.choices((even, uneven, too_few), (5, 4, 1))[0]

    def _columns(self, must_be_even: bool) -> int:
        even = 2 * self.ranks * self.chance.randint(1, 3)
        return even if must_be_even or self.chance.random() < 0.75 else even + 1

    def _changed(self, call: CallSizes, fixed_columns: bool) -> CallSizes:
        """One change at a time, since a graph is only reused where all else still fits its guards."""
        changes = {"rows": 9, "columns": 0 if fixed_columns else 2, "x": 6, "y": 1, "gradient": 5, "backward": 1}
        (change,) = self.chance.choices(list(changes), list(changes.values()))
        if change == "rows":
            return replace(call, rows=self._rows())
        if change == "columns":
            return replace(call, columns=self._columns(must_be_even=False))
        if change == "backward":
            return replace(call, backward=not call.backward)
        placements = list(call.placements)
        index = TENSORS.index(change)
        # Only its spec tells a Partial from a replica, since their shards have one shape.
        swapped = tuple({REPLICATE: PARTIAL, PARTIAL: REPLICATE}.get(each, each) for each in placements[index])
        swaps = swapped != placements[index] and self.chance.random() < 0.6
        placements[index] = swapped if swaps else self._placements(change)
        return replace(call, placements=tuple(placements))
