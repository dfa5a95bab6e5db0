"""Runs in the controller: start parents while pytest is still importing, if a test is likely to want them."""

import re
from pathlib import Path

import pytest

from rankwise.ranks.machine import usable_cores
from rankwise.ranks.pool import Pool

_MARKED = re.compile(rb"mark\.ranks\b")
_TORCHS_CLASSES = re.compile(rb"mark\.ranks\b|torch\.testing\._internal\.(common_distributed|common_fsdp|distributed)")
# The smallest job that is worth having parents for.
_RANKS = 2


class EarlyStart:
    def __init__(self, config: pytest.Config, pool: Pool, seed: int) -> None:
        self.config, self.pool, self.seed = config, pool, seed
        self.sign = _TORCHS_CLASSES if config.getoption("ranks_adopt") else _MARKED
        self.has_started = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if self.has_started or not isinstance(collector, pytest.Module) or not self._has_sign(collector.path):
            return
        self.has_started = True
        option = self.config.option
        # If the marked tests may be deselected, parents get only the cores that pytest does not use.
        selects = option.keyword or option.markexpr or option.deselect or any("::" in each for each in self.config.args)
        self.pool.start_parents(self.seed, range(min(_RANKS, usable_cores() - bool(selects))))

    def _has_sign(self, path: Path) -> bool:
        try:
            return self.sign.search(path.read_bytes()) is not None
        except OSError:
            return False
