"""A finding: one tensor that is wrong, and the reason. This is the one place that puts a reason into words."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

# What `check` and `ops` call their reference. Another name must fit the same slot: "is all zero, but not ...".
IN_EAGER = "in eager"


class TensorKind(StrEnum):
    """The part that a tensor plays. Stored verdicts hold these values."""

    INPUT = "input"
    OUTPUT = "output"
    LOSS = "loss"
    BUFFER = "buffer"
    # An input, or a parameter that needs no gradient, after forward has changed it in place.
    WRITTEN = "written"
    WEIGHT = "weight"
    # The gradient of a parameter, of an input, and of a module's output.
    GRAD = "grad"
    INPUT_GRAD = "input grad"
    OUTPUT_GRAD = "gradient"
    # What one optimizer step added to a weight.
    UPDATE = "update"
    OPTIMIZER_STATE = "optimizer state"
    # A weight or a buffer after it was saved and loaded again.
    SAVED = "saved"

    @property
    def is_gradient(self) -> bool:
        return self in (TensorKind.GRAD, TensorKind.INPUT_GRAD, TensorKind.OUTPUT_GRAD)

    @property
    def is_shared(self) -> bool:
        """Whether all ranks hold parts of one tensor. Of any other kind, each batch has a tensor of its own."""
        return self in _SHARED


_SHARED = frozenset(
    {TensorKind.WEIGHT, TensorKind.GRAD, TensorKind.UPDATE, TensorKind.OPTIMIZER_STATE, TensorKind.SAVED}
)


class Reason(StrEnum):
    """In what way a tensor is wrong. `_WORDS` shows which `Details` each reason uses."""

    # The error is above what is allowed, and has no simpler description.
    VALUES = "values"
    SCALED = "scaled"
    ALL_ZERO = "all zero"
    INTEGERS = "integers"
    NONFINITE_ACTUAL = "nonfinite actual"
    NONFINITE_EXPECTED = "nonfinite expected"
    SHAPE = "shape"
    # A rank's shard has another shape than the tensor's placements give it.
    LOCAL_SHAPE = "local shape"
    # The ranks' shards do not add up to the tensor.
    INCOMPLETE = "incomplete"
    DTYPE = "dtype"
    MISSING_GRADIENT = "missing gradient"
    UNEXPECTED_GRADIENT = "unexpected gradient"
    UNEXPECTED_ZERO_GRADIENT = "unexpected zero gradient"
    # No rank has the tensor.
    ABSENT = "absent"
    # The two differ, and at least one of them is no tensor.
    OTHER_VALUE = "other value"
    # These need no reference.
    REPLICAS_DIFFER = "replicas differ"
    RANKS_DIFFER = "ranks differ"
    NONFINITE = "nonfinite"
    NO_OPTIMIZER = "no optimizer"
    NOT_MOVED = "not moved"
    UNLIKE_START = "unlike start"


@dataclass(frozen=True, slots=True)
class Details:
    """The particulars of a reason: two shapes, dtypes or values, and a number of elements out of a total."""

    actual: object = None
    expected: object = None
    count: int = 0
    total: int = 0


@dataclass(frozen=True)
class Finding:
    """One tensor's result. `error`, `allowed` and `noise` are RMS values, as fractions of the tensor's own RMS."""

    kind: TensorKind
    name: str
    ranks: tuple[int, ...]
    # None for a tensor that agrees, such as the one that came closest to its limit.
    reason: Reason | None = None
    details: Details = Details()
    error: float | None = None
    allowed: float | None = None
    noise: float | None = None
    # Set if the tensor is the reference's times this, and little else is wrong.
    factor: float | None = None
    # What the reference is called, such as "with compile off" or "in the reference".
    reference: str = IN_EAGER

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}".strip()

    @property
    def words(self) -> str:
        """The reason, as the rest of a sentence that starts with the tensor."""
        if self.reason is None:
            return ""
        is_named = self.reference.startswith("in ")
        return _WORDS[self.reason].format(
            d=self.details,
            actual=shape_or_value(self.details.actual),
            expected=shape_or_value(self.details.expected),
            factor=self.factor,
            in_reference=self.reference,
            reference=self.reference.removeprefix("in ") if is_named else f"the run {self.reference}",
        )

    def __str__(self) -> str:
        figures = ""
        if self.error is not None:
            noise = "eager" if self.reference == IN_EAGER else "noise"
            figures = f"error {self.error:.1e}   allowed {self.allowed:.1e}   ({noise}: {self.noise:.1e})"
        return "   ".join(filter(None, [self.label, figures, self.words]))

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "name": self.name,
            "ranks": self.ranks,
            "error": self.error,
            "allowed": self.allowed,
            "eager": self.noise,
            "reason": self.reason,
            "words": self.words,
            "factor": self.factor,
        }


def ranks_in(findings: Iterable[Finding]) -> tuple[int, ...]:
    """All ranks on which any of the findings shows."""
    return tuple(sorted({rank for finding in findings for rank in finding.ranks}))


_WORDS = {
    Reason.VALUES: "",
    Reason.SCALED: "is scaled by {factor:.4g}",
    Reason.ALL_ZERO: "is all zero, but not {in_reference}",
    Reason.INTEGERS: "differs in {d.count} of {d.total} elements (such as {d.actual}, not {d.expected})",
    Reason.NONFINITE_ACTUAL: "has NaN or Inf only here, in {d.count} of {d.total} elements",
    Reason.NONFINITE_EXPECTED: "has NaN or Inf only {in_reference}, in {d.count} of {d.total} elements",
    Reason.SHAPE: "has shape {d.actual}, not {d.expected}",
    Reason.LOCAL_SHAPE: "has a shard of shape {d.actual} where {d.expected} belongs",
    Reason.INCOMPLETE: "has shards of {d.count} elements in all, not {d.total}",
    Reason.DTYPE: "has dtype {d.actual}, not {d.expected}",
    Reason.MISSING_GRADIENT: "is missing (None), but {reference} has a gradient",
    Reason.UNEXPECTED_GRADIENT: "is a tensor, but None {in_reference}",
    Reason.UNEXPECTED_ZERO_GRADIENT: "is all zero, but None {in_reference}",
    Reason.ABSENT: "is absent, but {reference} has it",
    Reason.OTHER_VALUE: "is {actual}, but {expected} {in_reference}",
    Reason.REPLICAS_DIFFER: "differs between its replicas",
    Reason.RANKS_DIFFER: "differs between the ranks",
    Reason.NONFINITE: "has NaN or Inf",
    Reason.NO_OPTIMIZER: "is in no optimizer",
    Reason.NOT_MOVED: "has not moved",
    Reason.UNLIKE_START: "starts with another mean or spread",
}


def shape_or_value(value: object) -> str:
    return f"shape {value}" if isinstance(value, tuple) else str(value)
