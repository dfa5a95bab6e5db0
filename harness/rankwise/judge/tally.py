"""The tally: what a series of comparisons has shown, and so what a pass is worth."""

from dataclasses import dataclass, field

from rankwise.judge.compare import Comparison
from rankwise.judge.shard import Key
from rankwise.records.findings import IN_EAGER, Finding, TensorKind

# These follow from gradients that were judged too, so listing them as noisy would add nothing.
_DERIVED = (TensorKind.WEIGHT, TensorKind.UPDATE, TensorKind.SAVED)


@dataclass
class Tally:
    tensors: int = 0
    # The tensor that came closest to its limit, and the fraction of the limit that it used.
    worst: Finding | None = None
    worst_ratio: float = 0.0
    # Each gradient, and whether the reference's was ever anything but zero.
    nonzero: dict[Key, bool] = field(default_factory=dict)
    _noisy: dict[Key, None] = field(default_factory=dict)

    def add(self, comparison: Comparison, reference: str = IN_EAGER) -> None:
        for key, judgement in comparison.items():
            measure = judgement.measure
            self.tensors += measure.is_tensor
            if measure.noisy and key.kind not in _DERIVED:
                self._noisy[key] = None
            if key.kind.is_gradient and measure.size is not None:
                self.nonzero[key] = self.nonzero.get(key, False) or judgement.nonzero
            if measure.ratio > self.worst_ratio:
                self.worst = judgement.finding(key, reference)
                self.worst_ratio = measure.ratio

    @property
    def too_noisy(self) -> tuple[str, ...]:
        """The labels of the tensors in which a small error could hide."""
        return tuple(map(str, self._noisy))

    @property
    def zero_gradients(self) -> list[Key]:
        """The gradients that were always zero in the reference. Any multiple of those agrees."""
        return [key for key, nonzero in self.nonzero.items() if not nonzero]


def has_tensors(comparison: Comparison) -> bool:
    return any(judgement.measure.is_tensor for judgement in comparison.values())


def has_gradients(comparison: Comparison) -> bool:
    return any(key.kind.is_gradient and judgement.measure.is_tensor for key, judgement in comparison.items())


def is_all_nonfinite(comparison: Comparison, kind: TensorKind) -> bool:
    """Whether the reference's floats of this kind are all NaN or Inf, so that agreeing with them shows nothing."""
    measures = [judgement.measure for key, judgement in comparison.items() if key.kind == kind]
    floats = [measure for measure in measures if measure.noise is not None or measure.noisy]
    return bool(floats) and not any(measure.informative for measure in floats)
