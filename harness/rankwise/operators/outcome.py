"""How one trial ended."""

import re
from dataclasses import dataclass
from typing import Literal

from rankwise.records.findings import Finding
from rankwise.records.signature import signature
from rankwise.records.verdict import Stage

Kind = Literal["pass", "mismatch", "error", "hang", "crash", "unsupported"]
# An operator gets the first of these that one of its trials has.
RANKING: tuple[Kind, ...] = ("mismatch", "crash", "hang", "error", "pass", "unsupported")
# The expression in this error comes from the sample's sizes.
_SYMBOLIC_SIZE = re.compile(r"(?<=: ).* \(<class 'torch.SymInt'>, N\)(?=is not tracked)")
COLLECTIVES_DIFFER = "the ranks issue different collectives"


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    stage: Stage = "parallel"
    # In which part of the trial: forward or backward, and at which size.
    where: str = ""
    message: str = ""
    detail: str = ""
    ranks: tuple[int, ...] = ()
    findings: tuple[Finding, ...] = ()
    # Of a pass: what it leaves open.
    unjudged: tuple[str, ...] = ()
    # Of a pass: whether gradients were computed.
    ran_backward: bool = False
    # Of a mismatch: the positions of the outputs whose values were left out, since they are random.
    random_outputs: tuple[int, ...] = ()
    # Whether the ranks have stopped in different places, so that their group is of no more use.
    parted: bool = False
    # Of a program: which of its calls failed, counted from 1.
    call: int | None = None
    # Of a program's exception: torch's functions in its traceback, and the one that raised it.
    frames: tuple[str, ...] = ()
    raised_in: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind not in ("pass", "unsupported")

    @property
    def symptom(self) -> str:
        """What is wrong, without the sample's own numbers."""
        if self.kind == "hang":
            return self.kind
        if self.kind != "mismatch":
            return _SYMBOLIC_SIZE.sub("a SymInt ", signature(self.message))[:120]
        first = self.findings[0]
        what = {"output": "output", "buffer": "changed input"}.get(first.kind, "gradient")
        for mark, aspect in (("shard", "local shape"), ("has shape", "global shape"), ("has dtype", "dtype")):
            if mark in first.words:
                return f"wrong {aspect} of the {what}"
        return f"wrong {what}"

    def is_like(self, other: "Outcome") -> bool:
        same_place = (self.stage, self.raised_in) == (other.stage, other.raised_in)
        return same_place and (self.kind, self.symptom) == (other.kind, other.symptom)
