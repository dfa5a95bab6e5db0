"""Runs in the controller: start parents while pytest is still importing, if a test is likely to want them."""

import re
from pathlib import Path

import pytest

from rankwise.ranks.machine import usable_cores
from rankwise.ranks.pool import Pool

_MARKED = re.compile(rb"mark\.ranks\b")
_MARKED_OR_ADOPTED = re.compile(
    rb"mark\.ranks\b|torch\.testing\._internal\.(common_distributed|common_fsdp|distributed)"
)
# The smallest job that is worth having parents for.
_RANKS = 2


class EarlyStart:
    """The plugin that starts them, at the first module whose source mentions the marker or an adopted class."""

    def __init__(self, config: pytest.Config, pool: Pool, seed: int) -> None:
        self.config = config
        self.pool = pool
        self.seed = seed
        self.pattern = _MARKED_OR_ADOPTED if config.getoption("ranks_adopt") else _MARKED
        self.has_started = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if (
            self.has_started
            or not isinstance(collector, pytest.Module)
            or not self._is_likely_to_need_ranks(collector.path)
        ):
            return
        self.has_started = True
        option = self.config.option
        # If the marked tests may be deselected, parents get only the cores that pytest does not use.
        selects = option.keyword or option.markexpr or option.deselect or any("::" in each for each in self.config.args)
        self.pool.start_parents(self.seed, range(min(_RANKS, usable_cores() - bool(selects))))

    def _is_likely_to_need_ranks(self, path: Path) -> bool:
        try:
            return self.pattern.search(path.read_bytes()) is not None
        except OSError:
            return False
