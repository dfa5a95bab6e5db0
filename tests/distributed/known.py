"""Expected failures. Each is a torch bug from known_bugs.toml, and holds only for its versions and its error."""

import pytest
import torch

from rankwise.records.known_bugs import known_bugs


def known_bug(name):
    bug = known_bugs()[name]
    return pytest.mark.xfail(
        bug.affects(torch.__version__),
        reason=f"{name}: {bug.title}",
        raises=pytest.RaisesExc(Exception, match=bug.signature),
        strict=True,
    )
