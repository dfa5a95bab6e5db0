"""What the user asks of `rankwise ops`. It imports no torch."""

import math
from dataclasses import dataclass

from rankwise.records.mesh import MeshShape

# The default of --samples, by whether operators are named and whether they are compiled.
SAMPLES = {("named", "eager"): 60, ("all", "eager"): 8, ("named", "compiled"): 30, ("all", "compiled"): 2}


def is_case(name: str) -> bool:
    return name.endswith(".py") or "/" in name


@dataclass(frozen=True)
class Options:
    mesh: MeshShape
    samples: int
    backend: str | None = None
    is_dynamic: bool = False
    seed: int = 0
    # For one trial.
    timeout: float = 60
    # Without one, the trials are the same on a machine of any speed.
    has_deadline: bool = True

    @property
    def seconds_per_operator(self) -> float:
        """A sample takes a fraction of a second in eager, unless DTensor's search for a strategy explodes."""
        return self.samples * self.timeout / 12 if self.has_deadline and not self.backend else math.inf

    def result_name(self, operator: str) -> str:
        return f"{operator}::{self.backend or 'uncompiled'}{'-dynamic' if self.is_dynamic else ''}-{self.mesh}"

    def flags(self) -> str:
        compiled = f" --backend {self.backend} --dynamic {'on' if self.is_dynamic else 'off'}" if self.backend else ""
        return f"--mesh {self.mesh}{compiled} --samples {self.samples} --seed {self.seed}"
