"""A check's usage: a meter for each stage, and what their readings say."""

from rankwise.internals.memory_events import is_profiling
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
        self._readings: dict[Stage, Reading] = {}
        # A process has one profiler, and XLA's memory is its own affair.
        is_taken = setup.world.device.type == "cpu" and any(setup.world.all_gather(is_profiling()))
        self._can_measure = not (is_taken or setup.recipe.device)
        if is_taken and setup.recipe.max_memory:
            raise UsageError("max_memory cannot be checked while torch's profiler runs")

    def meter(self) -> Meter:
        world = self._setup.world
        return Meter(world.device, world.layout.axes, world.layout.data_axes) if self._can_measure else IDLE

    def gather(self, stage: Stage, meter: Meter) -> None:
        """A collective."""
        if readings := list(filter(None, self._setup.world.all_gather(meter.reading()))):
            self._readings[stage] = excess.of_all_ranks(readings)

    def usage(self) -> tuple[Usage | None, list[str]]:
        """The usage so far, and a line for each excess."""
        if "parallel" not in self._readings:
            return None, []
        lines = self._setup.facts.forward_lines
        return excess.compare(self._readings["parallel"], self._readings.get("compiled"), lines)

    def why_oversized(self) -> str | None:
        usage, limit = self.usage()[0], self._setup.recipe.max_memory
        if not (usage and limit and usage.judged.peak_bytes > limit):
            return None
        peak, parts = size_words(usage.judged.peak_bytes), usage.judged.parts_words
        return Message.OVERSIZED.format(peak=peak, limit=size_words(limit), parts=parts)
