"""A random program: its steps, how it is compiled, and the calls that it gets. It imports no torch."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from rankwise.operators.programs.steps import PLAIN_RETURN, Step

# One placement for each axis of the mesh, as source text.
Placements = tuple[str, ...]
# What a call places: the inputs, and the gradient that comes into each output.
TENSORS = ("x", "y", "w", "z", "gradient")
REPLICATE, PARTIAL, ROWS, COLUMNS = "Replicate()", "Partial()", "Shard(0)", "Shard(1)"


def list_text(placements: Iterable[str]) -> str:
    return f"[{', '.join(placements)}]"


@dataclass(frozen=True)
class Call:
    """The sizes and placements of one call."""

    rows: int
    columns: int
    # In the order of TENSORS.
    placements: tuple[Placements, ...]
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
class Program:
    """A function of four DTensors, which is compiled once and then gets each of `calls`."""

    # The size of each axis.
    mesh: tuple[int, ...]
    steps: tuple[Step, ...]
    ending: Step
    calls: tuple[Call, ...]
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
        """What is unusual about it. Once it is reduced, these are what its fault needs."""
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

    def __str__(self) -> str:
        autograd = ", with compiled autograd" if self.compiled_autograd else ""
        calls = (f"call {number}: {call}" for number, call in enumerate(self.calls, 1))
        return "\n".join([self.source, f"dynamic={self.dynamic}{autograd}", *calls])


def _function(name: str, statements: Iterable[str]) -> str:
    body = textwrap.indent("\n".join(statements), "    ")
    return f"def {name}(x, y, w, z):\n{body}"
