"""Runs in the controller: tell ranks whether they can have the user's terminal, and follow their prompts."""

import contextlib
import os
import termios
from collections.abc import Generator

import pytest

from rankwise.plugin import private
from rankwise.plugin.marker import torch_base_class
from rankwise.ranks.pool import Pool
from rankwise.ranks.protocol import Debugging, Prompt


class Debugger:
    """The plugin that gives a pool its `debugging` and its `on_prompt`."""

    def __init__(self, config: pytest.Config, pool: Pool) -> None:
        self.config = config
        self.pool = pool
        pool.on_prompt = self._on_prompt
        self._restore = contextlib.ExitStack()
        config.add_cleanup(self._restore.close)

    def pytest_sessionstart(self) -> None:
        terminal, why_not = None, "pytest's input is no terminal"
        if self.pool.shared:
            why_not = "xdist's workers have no terminal; run the test with -n 0"
        elif self.pool.launch:
            why_not = "ranks under torchrun have no terminal"
        else:
            with private.real_input(self.config):
                terminal = os.ttyname(0) if os.isatty(0) else None
        if terminal:
            descriptor = os.open(terminal, os.O_RDWR | os.O_NOCTTY)
            self._restore.callback(os.close, descriptor)
            self._modes = descriptor, termios.TCSANOW, termios.tcgetattr(descriptor)
        self.pool.debugging = Debugging(
            terminal, why_not, *(self.config.getoption(each, False) for each in ("usepdb", "trace"))
        )

    def _on_prompt(self, prompt: Prompt) -> None:
        if prompt.state == "quit":
            pytest.exit("Quitting debugger")
        if prompt.state == "opened":
            # A rank that is killed at its prompt leaves the terminal as readline has set it.
            self._restore.callback(termios.tcsetattr, *self._modes)
            self.config.hook.pytest_enter_pdb(config=self.config, pdb=None)  # Other plugins stop their timers.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """An adopted test's prompts open on its ranks. Here, they would only show torch's harness."""
        if not (self.config.getoption("ranks_adopt") and torch_base_class(item) not in (None, "MultiThreadedTestCase")):
            return (yield)
        with private.without_debugger(self.config):
            return (yield)
