"""What the user asks of `rankwise ops`. It imports no torch."""

from dataclasses import dataclass

from rankwise.records.mesh import MeshShape

# The default of --samples, by whether operators are named and whether they are compiled.
SAMPLES = {("named", "eager"): 60, ("all", "eager"): 8, ("named", "compiled"): 30, ("all", "compiled"): 2}
# The name under which random programs are reported, as if they were an operator.
PROGRAMS = "programs"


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
    # How many random programs run, in place of operators.
    programs: int = 0

    def result_name(self, operator: str) -> str:
        return f"{operator}::{self.backend or 'uncompiled'}{'-dynamic' if self.is_dynamic else ''}-{self.mesh}"

    def flags(self) -> str:
        if self.programs:
            return f"--programs {self.programs} --mesh {self.mesh} --backend {self.backend} --seed {self.seed}"
        compiled = f" --backend {self.backend} --dynamic {'on' if self.is_dynamic else 'off'}" if self.backend else ""
        return f"--mesh {self.mesh}{compiled} --samples {self.samples} --seed {self.seed}"
