"""What the user asks of `rankwise ops`. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

from rankwise.records.mesh import MeshShape

# The default of --samples, by whether operators are named and whether they are compiled.
SAMPLES = {("named", "eager"): 60, ("all", "eager"): 8, ("named", "compiled"): 30, ("all", "compiled"): 2}
# The name under which each family of random programs is reported, as if it were an operator.
PROGRAMS = {"dtensor": "programs", "training": "training"}
Family = Literal["dtensor", "training"]


def is_case(name: str) -> bool:
    return name.endswith(".py") or "/" in name


@dataclass(frozen=True)
class OpsOptions:
    mesh: MeshShape
    samples: int
    backend: str | None = None
    is_dynamic: bool = False
    seed: int = 0
    # For one trial.
    timeout: float = 60
    # How many random programs run, in place of operators.
    programs: int = 0
    family: Family = "dtensor"

    def result_name(self, operator: str) -> str:
        return f"{operator}::{self.backend or 'uncompiled'}{'-dynamic' if self.is_dynamic else ''}-{self.mesh}"

    def flags(self) -> str:
        if self.programs:
            family = "" if self.family == "dtensor" else f" --family {self.family}"
            return f"--programs {self.programs}{family} --mesh {self.mesh} --backend {self.backend} --seed {self.seed}"
        compiled = f" --backend {self.backend} --dynamic {'on' if self.is_dynamic else 'off'}" if self.backend else ""
        return f"--mesh {self.mesh}{compiled} --samples {self.samples} --seed {self.seed}"
