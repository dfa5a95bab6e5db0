"""Runs in the controller: find the options that tests' ids depend on, which a command that reruns one must keep."""

import argparse
from collections.abc import Generator
from typing import Any

import pytest

from rankwise.plugin import private

_READ = pytest.StashKey[set[str]]()
# These decide which plugins and settings there are.
_ALWAYS = {"plugins", "inifilename", "override_ini"}


class OptionWatcher:
    """The plugin that notes each option that is read while tests are parametrized, such as pytest-repeat's count."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        read = metafunc.config.stash.setdefault(_READ, set())

        class Watched(argparse.Namespace):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        options = metafunc.config.option
        options.__class__ = Watched
        try:
            return (yield)
        finally:
            options.__class__ = argparse.Namespace


def flags_for_ids(config: pytest.Config) -> list[str]:
    """The options that test ids depend on, as the user has typed them."""
    needed = _ALWAYS | config.stash.get(_READ, set())
    actions = {flag: action for action in private.option_actions(config) for flag in action.option_strings}
    words, flags = iter(map(str, config.invocation_params.args)), []
    for word in words:
        action = actions.get(word.partition("=")[0])
        value = [next(words, "")] if action and word in actions and action.nargs is None else []
        # `verify-fix` gives its own plugins, and folders that are gone by the time of a rerun.
        is_the_users = not any(
            each.startswith(("rankwise.plugin.", "--override-ini=cache_dir")) for each in (word, *value)
        )
        if action and action.dest in needed and is_the_users:
            flags += [word, *value]
    return flags
