"""What `verify-fix` tells one run of pytest, and the files in which that answers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

OPTION = "--ranks-gate"


@dataclass(frozen=True)
class Gate:
    """`folder` is new. The run leaves its answers there."""

    folder: Path
    left_out: Collection[str] = ()
    # The tests run from the quickest on. One that is not listed comes first.
    seconds: Mapping[str, float] = field(default_factory=dict)
    # Soon after one of these has failed, the run stops.
    must_pass: Collection[str] = ()
    # Whether to record the files and the variables that each test reads, and whether torch's lines too.
    records_reach: bool = False
    records_lines: bool = False

    @property
    def collected(self) -> Path:
        """JSON: for each test, left out or not, its file and whether it is `marked`, `adopted` or `plain`."""
        return self.folder / "collected.json"

    @property
    def stopped(self) -> Path:
        """The file that exists if the run has stopped for `must_pass`."""
        return self.folder / "stopped"
