"""Expected failures. Each is a torch bug from known_bugs.toml, and holds only for its versions and its error."""

import pytest
import torch

from rankwise.records.known_bugs import known_bugs


class OnThisRank:
    """A condition that pytest tests in the rank, which alone knows its device."""

    def __init__(self, bug, dtype):
        self.bug, self.dtype = bug, dtype

    def __bool__(self):
        return self.bug.affects(torch.__version__, "cuda" if torch.cuda.is_initialized() else "cpu", self.dtype)


def known_bug(name, dtype="float32"):
    bug = known_bugs()[name]
    return pytest.mark.xfail(
        OnThisRank(bug, dtype),
        reason=f"{name}: {bug.title}",
        raises=pytest.RaisesExc(Exception, match=bug.signature),
        strict=True,
    )
