"""A `Lead`: all that one rank of a rerun takes from the first run."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rankwise.audit.trace.events import LoaderPass, Site
from rankwise.audit.trace.store import Stored
from rankwise.audit.trace.trace import Trace


class Portion(NamedTuple):
    """Some rows that one rank fetched or drew at once."""

    content: Stored
    rows: int


@dataclass(frozen=True)
class RecordedPass:
    """The rows of one pass over a loader. A pass that fed no training has none, and only keeps its place."""

    info: LoaderPass
    portions: Sequence[Portion] = ()


@dataclass(frozen=True)
class Rows:
    """The streams of rows to replay."""

    passes: Sequence[RecordedPass] = ()
    draws: Mapping[Site, Sequence[Portion]] = field(default_factory=dict)
    # Of each `parts` batches in a stream, this rank takes the one numbered `part`.
    part: int = 0
    parts: int = 1
    # Whether only a process that trains alone may replay them, since it is not known how several would share them.
    is_for_one_rank: bool = False


@dataclass(frozen=True)
class Lead:
    trace: Trace
    rows: Rows


def write_leads(folder: Path, by_rank: Mapping[int | None, Lead]) -> None:
    """The lead under None is for any rank that has none of its own."""
    folder.mkdir()
    for rank, lead in by_rank.items():
        (folder / str(rank)).write_bytes(pickle.dumps(lead))


def read_lead(folder: Path, rank: int) -> Lead | None:
    files = [file for file in (folder / str(rank), folder / str(None)) if file.exists()]
    lead: Lead | None = pickle.loads(files[0].read_bytes()) if files else None
    return lead
