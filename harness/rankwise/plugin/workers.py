"""What xdist's leading process and its workers share: a folder for leases, and the line that names the backend."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import pytest

from rankwise.ranks.leases import hold_keepalive
from rankwise.ranks.pool import KEEPALIVE
from rankwise.system.atomic import write_atomically

# The key in `workerinput` of the folder that they share.
SHARED = "rankwise_shared"
_NOTICE = "notice.json"


def is_distributing(config: pytest.Config) -> bool:
    """Whether xdist hands this run's tests to workers."""
    return bool(config.getoption("tx", None)) and config.getoption("dist", "no") != "no"


def send_to_controller(shared: Path, header: str | None, refusal: str | None) -> None:
    """Give the controller the backend's line, or a usage error. Only workers collect, so only they know."""
    write_atomically(shared / _NOTICE, json.dumps([header, refusal]))


class XdistController:
    """The plugin in xdist's leading process. It owns the shared folder, and holds the lock that keeps ranks alive."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        folder = tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        self.shared = Path(folder.name)
        self.keepalive = contextlib.ExitStack()
        self.keepalive.enter_context(hold_keepalive(self.shared / KEEPALIVE))
        config.add_cleanup(self.keepalive.close)
        self.announced = False

    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen:
            node.workerinput[SHARED] = str(self.shared)

    def pytest_xdist_node_collection_finished(self) -> None:
        if self.announced or not (self.shared / _NOTICE).exists():
            return
        self.announced = True
        header, refusal = json.loads((self.shared / _NOTICE).read_text())
        if refusal:
            raise pytest.UsageError(refusal)
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if header and terminal:
            terminal.write_line(header)

    def pytest_keyboard_interrupt(self) -> None:
        # xdist waits several seconds before it interrupts a worker.
        self.keepalive.close()
