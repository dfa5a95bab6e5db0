"""An outcome: how one trial ended."""

import re
from dataclasses import dataclass
from typing import Literal

from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.signature import signature
from rankwise.records.verdict import Stage

Kind = Literal["pass", "mismatch", "error", "hang", "crash", "unsupported"]
# An operator's verdict is the first of these that one of its trials has.
RANKING: tuple[Kind, ...] = ("mismatch", "crash", "hang", "error", "pass", "unsupported")
COLLECTIVES_DIFFER = "the ranks issue different collectives"

# Stored signatures hold the words of these two tables.
_TENSORS = {TensorKind.OUTPUT: "output", TensorKind.BUFFER: "changed input", TensorKind.WEIGHT: "update"}
_METADATA: dict[Reason | None, str] = {
    Reason.LOCAL_SHAPE: "local shape",
    Reason.INCOMPLETE: "local shape",
    Reason.SHAPE: "global shape",
    Reason.DTYPE: "dtype",
}
# The expression in this error comes from the sample's sizes.
_SYMBOLIC_SIZE = re.compile(r"(?<=: ).* \(<class 'torch.SymInt'>, N\)(?=is not tracked)")
_MAX_SYMPTOM_LENGTH = 120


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
    # Whether it failed in backward.
    in_backward: bool = False
    # For a pass: what was not compared.
    unjudged: tuple[str, ...] = ()
    # For a pass: whether gradients were computed.
    ran_backward: bool = False
    # For a pass: whether the floor alone was exceeded.
    needed_noise: bool = False
    # For a mismatch: the positions of the outputs whose values were left out, since they are random.
    random_outputs: tuple[int, ...] = ()
    # Whether the ranks have crashed, timed out or are no longer sound.
    needs_new_ranks: bool = False
    # For a random program: which of its calls or steps failed, counted from 1.
    call: int | None = None
    # For an exception: torch's functions in its traceback, and the one that raised it.
    frames: tuple[str, ...] = ()
    raised_in: str = ""
    # For a random program: whether it failed only on what a later launch would load from the compile cache.
    in_second_launch: bool = False

    @property
    def is_fault(self) -> bool:
        return self.kind not in ("pass", "unsupported")

    @property
    def has_wrong_metadata(self) -> bool:
        """Whether the first wrong tensor has a wrong shape or dtype, as opposed to wrong values."""
        return bool(self.findings) and self.findings[0].reason in _METADATA

    @property
    def symptom(self) -> str:
        """What is wrong, without the sample's own numbers."""
        if self.kind == "hang":
            return self.kind
        if self.kind != "mismatch":
            return _SYMBOLIC_SIZE.sub("a SymInt ", signature(self.message))[:_MAX_SYMPTOM_LENGTH]
        first = self.findings[0]
        tensor = _TENSORS.get(first.kind, "gradient")
        return f"wrong {_METADATA[first.reason]} of the {tensor}" if self.has_wrong_metadata else f"wrong {tensor}"

    def is_like(self, other: "Outcome") -> bool:
        """Whether both show the same failure."""
        same_place = (self.stage, self.raised_in, self.in_second_launch) == (
            other.stage,
            other.raised_in,
            other.in_second_launch,
        )
        return same_place and (self.kind, self.symptom) == (other.kind, other.symptom)
