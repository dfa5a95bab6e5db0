"""Expected failures. Each is a torch bug from known_bugs.toml, and holds only for its versions and its error."""

import functools

import pytest
import torch

from rankwise import ParityError
from rankwise.parity.errors import describe_error, torch_frames
from rankwise.records.known_bugs import known_bugs


class OnThisRank:
    """A condition that pytest tests in the rank, which alone knows its device."""

    def __init__(self, bug, dtype):
        self.bug, self.dtype = bug, dtype

    def __bool__(self):
        return self.bug.affects(torch.__version__, "cuda" if torch.cuda.is_initialized() else "cpu", self.dtype)


def shows(bug, error):
    if isinstance(error, ParityError):
        return bug.shows_in(error.verdict)
    return bug.is_error(describe_error(error), torch_frames(error))


def known_bug(name, dtype="float32"):
    bug = known_bugs()[name]
    return pytest.mark.xfail(
        OnThisRank(bug, dtype),
        reason=f"{name}: {bug.title}",
        raises=pytest.RaisesExc(Exception, check=functools.partial(shows, bug)),
        strict=True,
    )
