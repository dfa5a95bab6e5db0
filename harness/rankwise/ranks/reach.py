"""Record what a process reaches for a test: torch's lines, the user's files, and environment variables."""

import multiprocessing.process
import os
import pickle
import re
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from rankwise.internals.tracing import is_inductors_cpu_probe, report_traced_code, run_backward_in_this_thread
from rankwise.ranks.variables import ReadVariables
from rankwise.system.atomic import write_atomically
from rankwise.system.origins import Origin, origin_of

# A label says whom a record counts for: one test, those whose ids start with a label that ends in `::`, or these.
ALL_TESTS, IN_PYTEST = "", "(the tests in pytest's own process)"
# These run none of torch's Python. Any other program may, and nobody records it.
_PLAIN_PROGRAM = re.compile(
    r"(.*-)?(g\+\+|gcc|c\+\+|cc|clang|clang\+\+|ld|nvcc|ptxas|ldconfig|uname|lscpu|openssl)(-[\d.]+)?"
)
_XDIST_WORKER = "import sys;exec(eval(sys.stdin.readline()))"


@dataclass
class Reached:
    """What one process has reached under one label."""

    label: str
    # For each of torch's files, a number in which the bit of each line that ran is set.
    lines: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    files: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    # False if the process died, or has started one that was not recorded. It may then have reached anything.
    is_complete: bool = False


class Recording(NamedTuple):
    """Where records go, and whether they have torch's lines, which halves the speed."""

    folder: Path
    has_lines: bool


class LineTracer:
    """A process has at most one, which a fork inherits. `begin` and `end` frame each record."""

    active: "LineTracer | None" = None

    def __init__(self, recording: Recording, watches_programs: bool) -> None:
        self.recording = recording
        # That of the ranks which this process starts, and of other programs.
        self.childrens_label = ALL_TESTS
        self.watches_programs = watches_programs
        self._reached: Reached | None = None
        self._path = recording.folder
        self._coverage: Any = None
        self._variables = ReadVariables()
        LineTracer.active = self
        sys.addaudithook(self._see_event)
        report_traced_code(self._see_traced)
        run_backward_in_this_thread()
        start = multiprocessing.process.BaseProcess.start

        def starting(process: Any) -> None:
            self.lose_track()
            start(process)

        multiprocessing.process.BaseProcess.start = starting  # type: ignore[method-assign, assignment]

    def begin(self, label: str) -> None:
        self.end()
        self._reached, self._path = Reached(label), self._new_path()
        self.childrens_label = label
        if self.watches_programs:  # What a parent that was killed has reached, no rank has seen.
            write_atomically(self._path, pickle.dumps(Reached(label, {})))
        if self.recording.has_lines:
            import coverage

            self._coverage = coverage.Coverage(data_file=None, config_file=False, include=["*/torch/*"])
            self._coverage.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
            self._coverage.start()

    def end(self) -> None:
        reached, self._reached = self._reached, None
        if reached is None:
            return
        if self._coverage:
            self._coverage.stop()
            data = self._coverage.get_data()
            for file in data.measured_files():
                reached.lines[file] |= sum(1 << line for line in data.lines(file) or ())
        reached.lines, reached.variables, reached.is_complete = dict(reached.lines), set(self._variables.read), True
        write_atomically(self._path, pickle.dumps(reached))

    def see_file(self, path: str) -> None:
        file = Path(path).absolute()
        if file.parent.name == "__pycache__":  # The source is not opened while this is fresh.
            file = file.parent.with_name(f"{file.name.partition('.')[0]}.py")
        if self._reached and origin_of(str(file)) is Origin.USER:
            self._reached.files.add(str(file))

    def lose_track(self) -> None:
        """Note that the current test may reach anything."""
        if self.watches_programs:
            write_atomically(self._new_path(), pickle.dumps(Reached(self.childrens_label, {})))

    def _new_path(self) -> Path:
        return self.recording.folder / f"{uuid.uuid4().hex}.reached"

    def _see_traced(self, code: CodeType) -> None:
        if self._reached and "/torch/" in code.co_filename:
            self._reached.lines[code.co_filename] |= sum(1 << n for n in {n for *_, n in code.co_lines() if n})

    def _see_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if isinstance(arguments[0], str | Path) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
                self.see_file(str(arguments[0]))
        elif event == "subprocess.Popen":
            is_worker = _XDIST_WORKER in arguments[1] and self.childrens_label in (ALL_TESTS, IN_PYTEST)
            records_itself = is_worker or "rankwise.ranks" in arguments[1]
            is_plain = _PLAIN_PROGRAM.fullmatch(os.path.basename(os.fsdecode(arguments[0])))
            if not (records_itself or is_plain or is_inductors_cpu_probe(arguments[1])):
                self.lose_track()
        elif event in ("os.fork", "os.forkpty", "os.system", "os.exec"):
            self.lose_track()
