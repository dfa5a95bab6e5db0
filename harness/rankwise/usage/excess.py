"""Where a compiled model holds or sends clearly more than its twin in eager."""

import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rankwise.records.usage import Traffic, Waste, size_words
from rankwise.usage.meter import Reading

# docs/figures.md has the ratios of healthy recipes, from which these come.
MEMORY_RATIO, TRAFFIC_RATIO = 1.5, 1.25
# What is saved beyond eager's must also be this fraction of eager's activations, since eager may save next to nothing.
LEAST_FRACTION_OF_ACTIVATIONS = 0.1


def largest(readings: Sequence[Reading]) -> Reading:
    """Each figure from the rank, or the call, that needs most."""
    fullest = max(readings, key=lambda each: each.usage.peak_bytes)
    saving = max(readings, key=lambda each: each.usage.saved_bytes)
    busiest = max(readings, key=lambda each: sum(traffic.bytes for traffic in each.usage.collectives))
    usage = replace(fullest.usage, saved_bytes=saving.usage.saved_bytes, collectives=busiest.usage.collectives)
    return Reading(usage, saving.saved_by_block, busiest.lines)


def find(pairs: Sequence[tuple[Reading, Reading]], block_lines: Mapping[str, str]) -> dict[Waste, str]:
    """A line for each kind of excess, from the first call that has it. A later call may run another graph.

    Each pair is one call in eager and compiled. `block_lines` has the `file:line` of each block's forward.
    """
    found: dict[Waste, str] = {}
    for waste, excess in _KINDS.items():
        if words := next(filter(None, (excess(*pair, block_lines) for pair in pairs)), None):
            found[waste] = f"excess {waste}: {words}"
    return found


def _excess_memory(eager: Reading, compiled: Reading, block_lines: Mapping[str, str]) -> str | None:
    own, twin = compiled.usage, eager.usage
    margin = LEAST_FRACTION_OF_ACTIVATIONS * twin.peak_parts["activations"]
    if own.saved_bytes > max(MEMORY_RATIO * twin.saved_bytes, twin.saved_bytes + margin):
        blocks = [name for name in compiled.saved_by_block if name and name in eager.saved_by_block]
        block = max(blocks, key=lambda name: compiled.saved_by_block[name] - eager.saved_by_block[name], default="")
        kept, in_eager = (each.saved_by_block[block] if block else each.usage.saved_bytes for each in (compiled, eager))
        name = f"block {block}" if block.isdecimal() else block or "the model"
        words = f"{name} keeps {size_words(kept)} for backward, and in eager {size_words(in_eager)}"
        return f"compiled, {words}{_at(block_lines.get(block) or block_lines.get(''))}"
    if own.peak_bytes > MEMORY_RATIO * twin.peak_bytes:
        part = max(own.peak_parts, key=lambda each: own.peak_parts[each] - twin.peak_parts[each])
        words = f"{size_words(own.peak_parts[part])} of {part}, and in eager {size_words(twin.peak_parts[part])}"
        return f"compiled, the peak holds {words}{_at(block_lines.get(''))}"
    return None


def _excess_traffic(eager: Reading, compiled: Reading, block_lines: Mapping[str, str]) -> str | None:
    """An axis counts as a whole, since the compiler may move a collective to another phase, or split it in two."""
    twins = {each.kind: each for each in eager.usage.collectives}
    allowed = {axis: TRAFFIC_RATIO * size for axis, (_, size) in eager.usage.by_axis().items()}
    axes = [axis for axis, (_, size) in compiled.usage.by_axis().items() if size > allowed.get(axis, 0)]
    if not axes:
        return None

    def twin(traffic: Traffic) -> Traffic:
        return twins.get(traffic.kind, replace(traffic, count=0, bytes=0))

    candidates = (each for each in compiled.usage.collectives if each.axis in axes)
    most = max(candidates, key=lambda each: each.bytes - twin(each).bytes)
    lines = compiled.lines.get(most.op, ())
    line = next((each for each in lines if each not in eager.lines.get(most.op, ())), next(iter(lines), None))
    in_eager = f"{twin(most).count} of {size_words(twin(most).bytes)}" if twin(most).count else "none"
    return (
        f"compiled, {most.phase} has {most.count} {most.op} on {most.axis} of {size_words(most.bytes)} in all,"
        f" and in eager {in_eager}{_at(line or block_lines.get(''))}"
    )


_KINDS: dict[Waste, Callable[..., str | None]] = {"memory": _excess_memory, "traffic": _excess_traffic}


def _at(place: str | None) -> str:
    if not place:
        return ""
    file, _, number = place.rpartition(":")
    return f"; at {place}: {linecache.getline(file, int(number)).strip()}"
