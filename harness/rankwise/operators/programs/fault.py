"""One cause of failure among random programs, for the terminal and the JSON."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from rankwise.operators.options import Options
from rankwise.operators.outcome import Outcome
from rankwise.operators.programs.program import Program
from rankwise.operators.programs.script import script_for
from rankwise.operators.report import NOT_REPEATED, fault_as_json, verdict_of
from rankwise.ranks.protocol import Backend
from rankwise.records.known_bugs import KnownBug, bug_of_program
from rankwise.records.verdict import Verdict


@dataclass(frozen=True)
class ProgramFault:
    """A cause, in the smallest program that shows it."""

    options: Options
    program: Program
    outcome: Outcome
    # How many programs showed it.
    programs: int = 1
    # False if fresh ranks did not show it again, as with a race.
    is_repeatable: bool = True

    @property
    def size(self) -> tuple[int, int]:
        return len(self.program.labels), self.outcome.call or len(self.program.calls)

    @property
    def signature(self) -> str:
        """An exception is known by its words and its place, and any other fault by what its program needs."""
        outcome = self.outcome
        launch = " of a second launch" if outcome.in_second_launch else ""
        headline = f"{outcome.kind} in the {outcome.stage} stage{launch}: {outcome.symptom}"
        if outcome.raised_in:
            autograd = " with compiled autograd" if self.program.compiled_autograd else ""
            return f"{headline} at {outcome.raised_in}{autograd}"
        return f"{headline} {self._circumstances}"

    @property
    def _circumstances(self) -> str:
        steps = ", ".join(sorted(set(self.program.labels))) or "any program"
        traits = self.program.traits
        return f"from {steps}" + (f" with {', '.join(traits)}" if traits else "")

    @property
    def known_bug(self) -> KnownBug | None:
        """A graph that is wrongly reused raises whatever its operators raise, so the circumstances count there too."""
        outcome = self.outcome
        signature = f"{self.signature}, {self._circumstances}" if outcome.raised_in else self.signature
        return bug_of_program(signature, outcome.message, outcome.frames, self.options.backend, version("torch"))

    @property
    def verdict(self) -> Verdict:
        notes = [f"smallest of {self.programs}:", *(f"  {line}" for line in str(self.program).splitlines())]
        if not self.is_repeatable:
            notes.append(NOT_REPEATED)
        return verdict_of(self.outcome, self.options, notes, self.known_bug)

    def as_json(self, ranks_backend: Backend) -> dict[str, Any]:
        script = script_for(self.program, self.outcome, self.options, ranks_backend, self.signature)
        bug = self.known_bug
        own = {"program": self.program.source, "steps": self.program.labels, "known_bug": bug and bug.name}
        calls = [str(call) for call in self.program.calls]
        return fault_as_json(self.verdict, self.signature, None, self.programs, script) | own | {"calls": calls}
