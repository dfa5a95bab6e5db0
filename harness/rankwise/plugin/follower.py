"""Runs in every process of a torchrun launch but the first, which alone prints and writes reports."""

import os

import pytest

from rankwise.plugin.private import redirect_terminal


def silence(config: pytest.Config) -> None:
    """Switch off this process's terminal output, reports and cache."""
    manager = config.pluginmanager
    # `basetemp` is emptied on first use, and a cache entry would overwrite the first process's.
    vars(config.option).update(xmlpath=None, basetemp=None, ranks_results=None, ranks_resume=False)
    manager.register(_Silencer(), "rankwise-follower")


class _Silencer:
    """The plugin that removes pytest's own writers once they are registered."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        manager = session.config.pluginmanager
        for plugin in manager.get_plugins():
            if type(plugin).__name__ in ("LogXML", "LFPlugin", "NFPlugin"):
                manager.unregister(plugin)
        redirect_terminal(session.config, open(os.devnull, "w"))  # noqa: SIM115
