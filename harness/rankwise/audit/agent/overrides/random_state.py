"""Give a rerun the first run's random state. A script that seeds by the clock would else draw other dropout masks."""

import functools
from collections import Counter

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.probes.randomness import set_random_state
from rankwise.audit.trace.events import TORCH, Stepped


class RandomStates:
    """Sets the first run's random state before each forward and after each step. A reference keeps its own."""

    def __init__(self, context: Context) -> None:
        self.context = context
        # How many calls of an optimizer have ended, and how often each module has been called since.
        self._calls = 0
        self._forwards: Counter[str] = Counter()

    @functools.cached_property
    def _lead_calls(self) -> list[Stepped]:
        lead = None if self.context.spec.as_reference else self.context.lead
        return [call for rank in lead.trace.ranks.values() for call in rank.all(Stepped)] if lead else []

    def before_forward(self, module: str) -> None:
        number = self._forwards[module]
        self._forwards[module] += 1
        if self._calls < len(self._lead_calls):
            recorded = self._lead_calls[self._calls].activity.forwards
            forwards = [each for each in recorded if each.with_gradients and each.module == module]
            if number < len(forwards):
                set_random_state(forwards[number].random_state or ())

    def after_optimizer(self) -> None:
        """This also serves a model that is called inside compiled code."""
        if self._calls < len(self._lead_calls) and (state := self._lead_calls[self._calls].random_state):
            with self.context.other_draws.accounted_for((TORCH,)):
                set_random_state(state)
        self._calls += 1
        self._forwards.clear()
