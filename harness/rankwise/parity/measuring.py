"""A check's usage: a meter for each stage, and what their readings say."""

from rankwise.parity.setup import Setup
from rankwise.parity.wording import Message
from rankwise.records.errors import UsageError
from rankwise.records.usage import Usage, size_words
from rankwise.records.verdict import Stage
from rankwise.usage import excess
from rankwise.usage.meter import IDLE, Meter, Reading


class Measurements:
    """`meter` starts on a stage, and `gather` reads it once the stage has agreed."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        # By stage, and by the number of the iteration.
        self._readings: dict[Stage, dict[int, Reading]] = {}
        self._lacks_a_call = False

    def meter(self) -> Meter:
        world = self._setup.world
        # XLA's memory is its own affair.
        return IDLE if self._setup.recipe.device else Meter(world.device, world.layout.axes, world.layout.data_axes)

    def gather(self, stage: Stage, meter: Meter) -> None:
        """A collective."""
        by_rank = self._setup.world.all_gather(meter.readings())
        self._lacks_a_call |= any(own.keys() != by_rank[0].keys() for own in by_rank)
        if numbers := [number for number in by_rank[0] if all(number in own for own in by_rank)]:
            self._readings[stage] = {number: excess.largest([own[number] for own in by_rank]) for number in numbers}

    def usage(self) -> tuple[Usage | None, list[str]]:
        """The usage so far, and a line for each excess."""
        eager, compiled = (self._readings.get(stage, {}) for stage in ("parallel", "compiled"))
        if not eager:
            return None, []
        pairs = [(eager[number], own) for number, own in compiled.items() if number in eager]
        found = excess.find(pairs, self._setup.facts.forward_lines)
        usages = [excess.largest(list(own.values())).usage for own in (eager, compiled) if own]
        return Usage(usages[0], usages[1] if compiled else None, tuple(found)), list(found.values())

    def why_oversized(self) -> str | None:
        usage, limit = self.usage()[0], self._setup.recipe.max_memory
        if limit and self._lacks_a_call:
            raise UsageError("max_memory cannot be checked, since a rank has no figures for one call; run it again")
        if limit and not usage:
            raise UsageError("max_memory cannot be checked while torch's profiler runs")
        if not (usage and limit and usage.judged.peak_bytes > limit):
            return None
        peak, parts = size_words(usage.judged.peak_bytes), usage.judged.parts_words
        return Message.OVERSIZED.format(peak=peak, limit=size_words(limit), parts=parts)
