"""Usage: what the largest call of a model sends and holds, on the rank that needs most."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from rankwise.records.errors import UsageError

Part = Literal["weights", "gradients", "optimizer state", "gathered weights", "activations"]
PARTS: tuple[Part, ...] = ("weights", "gradients", "optimizer state", "gathered weights", "activations")
Waste = Literal["memory", "traffic"]
# A figure has grown if it exceeds an earlier one by more than this fraction.
MAX_GROWTH = 0.05
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Traffic:
    """The collectives of one kind. `bytes` are those of the larger tensor of each, summed."""

    axis: str
    phase: str
    op: str
    count: int
    bytes: int

    @property
    def kind(self) -> tuple[str, str, str]:
        return self.axis, self.phase, self.op


@dataclass(frozen=True)
class ModelUsage:
    """The usage of one version of the model."""

    peak_bytes: int
    # What forward leaves for backward.
    saved_bytes: int
    collectives: tuple[Traffic, ...]
    # What the peak consists of.
    peak_parts: dict[Part, int] = field(default_factory=dict)

    def by_axis(self) -> dict[str, tuple[int, int]]:
        """How many collectives each axis carries, and how many bytes."""
        counts, sizes = Counter[str](), Counter[str]()
        for each in self.collectives:
            counts[each.axis] += each.count
            sizes[each.axis] += each.bytes
        return {axis: (counts[axis], size) for axis, size in sizes.most_common()}

    @property
    def traffic_words(self) -> str:
        parts = [
            f"{axis}: {count}{'' if number else ' collective' + 's' * (count != 1)}, {size_words(size)}"
            for number, (axis, (count, size)) in enumerate(self.by_axis().items())
        ]
        return "; ".join(parts) or "none"

    @property
    def parts_words(self) -> str:
        return ", ".join(f"{part} {size_words(self.peak_parts.get(part, 0))}" for part in PARTS)


@dataclass(frozen=True)
class Usage:
    """The recipe's usage in eager, and compiled if it was."""

    parallel: ModelUsage
    compiled: ModelUsage | None = None
    # Of what the compiled model needs clearly more than its twin.
    excess: tuple[Waste, ...] = ()

    @property
    def judged(self) -> ModelUsage:
        """The usage of the model as it would be launched."""
        return self.compiled or self.parallel

    def lines(self) -> list[str]:
        own, eager = self.judged, self.parallel
        memory = f"memory   {size_words(own.peak_bytes)} at the peak; {size_words(own.saved_bytes)} saved for backward"
        traffic = f"traffic  {own.traffic_words}"
        if self.compiled:
            memory += f" (eager: {size_words(eager.peak_bytes)} and {size_words(eager.saved_bytes)})"
            traffic += f" (eager: {'the same' if own.by_axis() == eager.by_axis() else eager.traffic_words})"
        return [memory, traffic]


def size_words(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def parse_size(value: object, what: str) -> int:
    """A user's amount of memory in bytes, or a UsageError that calls it `what`."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*", str(value).lower())
    size = Decimal(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else Decimal(0)
    is_part_of_a_byte = match and _UNITS.get(match[2]) == 1 and size % 1
    if size < 1 or is_part_of_a_byte:
        raise UsageError(f"{what} must be a size such as 80GiB or 80GB, or a whole number of bytes, not {value!r}")
    return int(size)


def is_stored_usage(entry: Any) -> bool:
    try:
        return (
            isinstance(entry["mesh"], str | None) and isinstance(entry["backend"], str | None) and bool(_figures(entry))
        )
    except (KeyError, TypeError):
        return False


def growth(earlier: Sequence[Mapping[str, Any]], later: Sequence[Mapping[str, Any]]) -> list[str]:
    """The figures that have grown between two results' `usage`. Checks of one backend and mesh pair up in order."""
    unpaired, grown = list(earlier), []
    for entry in later:
        setup = entry["backend"], entry["mesh"]
        if past := next((each for each in unpaired if (each["backend"], each["mesh"]) == setup), None):
            unpaired.remove(past)
            before = _figures(past)
            grown += [
                f"{name} from {size_words(before[name])} to {size_words(size)}"
                for name, size in _figures(entry).items()
                if size > (1 + MAX_GROWTH) * before[name]
            ]
    return grown


def _figures(entry: Mapping[str, Any]) -> Counter[str]:
    figures = Counter[str]()
    for name, side in (("compiled", entry["compiled"]), ("eager", entry["parallel"])):
        if side is not None:
            figures[f"the {name} peak"] = side["peak_bytes"]
            figures[f"{name} bytes saved for backward"] = side["saved_bytes"]
            for each in side["collectives"]:
                figures[f"{name} traffic on {each['axis']}"] += each["bytes"]
    if not all(type(size) is int for size in figures.values()):
        raise TypeError("a size is no whole number")
    return figures
