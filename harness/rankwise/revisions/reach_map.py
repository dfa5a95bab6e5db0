"""The map: each test's result on the installed torch, which of torch's lines it reaches, and what else it rests on."""

import hashlib
import json
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import rankwise
from rankwise.ranks.machine import usable_cores
from rankwise.ranks.reach import ALL_TESTS, IN_PYTEST, Reached
from rankwise.ranks.seeds import new_job_seed, new_run_seed
from rankwise.ranks.variables import is_read_natively
from rankwise.records.gate import Gate
from rankwise.records.results import Result
from rankwise.revisions.overlay import installed_torch
from rankwise.system.atomic import write_atomically

# Libraries read these, and they differ from one terminal to the next.
_OF_THE_TERMINAL = {"TERM", "COLORTERM", "COLUMNS", "LINES", "PWD", "OLDPWD", "SHLVL", "_", "PYTEST_CURRENT_TEST"}
# For each of torch's files, as `torch/nn/init.py`: the bits of the lines that ran.
Lines = dict[str, int]


@dataclass
class MappedTest:
    """What the map knows of one test."""

    result: Result
    # None if it may reach any.
    lines: Lines | None
    runs_in_pytest: bool
    # The digest of each of the user's files that it has read, by the path that the user knows.
    files: dict[str, str]


def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "missing"


def _fingerprint(package: Path) -> list[tuple[str, int, int]]:
    files = (os.path.join(top, name) for top, _, names in os.walk(package, followlinks=True) for name in names)
    stats = ((file, os.stat(file)) for file in files if file.endswith((".py", ".so", ".toml", ".jinja")))
    return sorted((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats)


def map_path(folder: Path, *selection: object) -> Path:
    """The file of the map for this torch, these packages, this folder and this selection of tests."""
    packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    sources = [_fingerprint(package) for package in (installed_torch(), Path(rankwise.__file__).parent)]
    key = repr((sys.executable, os.getcwd(), packages, sources, selection))
    return folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:24]}.map"


def _variable_digests(names: Iterable[str]) -> dict[str, str]:
    """Only digests are stored, since a variable may hold a secret."""
    relevant = {*names, *filter(is_read_natively, os.environ)} - _OF_THE_TERMINAL
    return {name: hashlib.sha256(repr(os.environ.get(name)).encode()).hexdigest() for name in relevant}


def _add(lines: Lines, more: Lines) -> None:
    for file, bits in more.items():
        lines[file] = lines.get(file, 0) | bits


@dataclass
class ReachMap:
    """`load` it, have it `forget_stale` tests, `learn` from a run of those that it lacks, and `save` it."""

    # Both sides get the same hash seeds and random states, or luck could pass for a fix.
    seed: int = field(default_factory=lambda: new_job_seed(new_run_seed(usable_cores())))
    tests: dict[str, MappedTest] = field(default_factory=dict)
    # What imports and parents reach, and what the tests in pytest's own process do. Its caches serve them all.
    by_all: Lines = field(default_factory=dict)
    in_pytest: Lines = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    conftests: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, path: Path) -> "ReachMap":
        """An empty one, if there is none or the environment has changed."""
        stored: ReachMap = pickle.loads(path.read_bytes()) if path.exists() else cls()
        return stored if stored.variables == _variable_digests(stored.variables) else cls()

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, pickle.dumps(self))

    def forget_stale(self, locate: Callable[[str], Path]) -> None:
        """`locate` says where the tests will find one of the user's files."""
        now = {file: digest_of(locate(file)) for file in {file for test in self.tests.values() for file in test.files}}
        self.tests = {name: test for name, test in self.tests.items() if test.files.items() <= now.items()}

    def learn(self, gate: Gate, results: Sequence[Result], users_path: Callable[[str], str | None]) -> bool:
        """Take in a run. `users_path` names a file as the user does, or gives None for the run's own.

        It returns False, and has forgotten all, if that run has loaded a new `conftest.py` that any test may rest on.
        """
        records: dict[str, list[Reached]] = defaultdict(list)
        for path in gate.folder.glob("*.reached"):
            record: Reached = pickle.loads(path.read_bytes())
            record.lines = {name: bits for file, bits in record.lines.items() if (name := _name_in_torch(file))}
            records[record.label].append(record)
        read = {file for own in records.values() for record in own for file in record.files}
        files = {file: (name, digest_of(Path(file))) for file in read if (name := users_path(file))}
        conftests = {name for name, digest in files.values() if name.endswith("conftest.py") and digest != "missing"}
        if self.tests and not conftests <= self.conftests:
            self.tests.clear()
            return False
        self.conftests |= conftests
        names = {name for own in records.values() for record in own for name in record.variables}
        self.variables |= _variable_digests(names)
        for lines, label in ((self.by_all, ALL_TESTS), (self.in_pytest, IN_PYTEST)):
            for record in records[label]:
                _add(lines, record.lines)
        collected = json.loads(gate.collected.read_text())
        self.tests = {name: test for name, test in self.tests.items() if name in collected}
        modules = {file for file, _ in collected.values()}
        for result in (each for each in results if each.test in collected):
            module, kind = collected[result.test]
            own = records[result.test] + records[f"{result.test.partition('::')[0]}::"]
            shared = records[ALL_TESTS] + (records[IN_PYTEST] if kind != "marked" else [])
            # A test with ranks of its own rests on another test module only if those ranks import it.
            needed = {file for record in shared for file in record.files if kind == "plain" or file not in modules}
            needed |= {module, *(file for record in own for file in record.files)}
            reached: Lines = {}
            for record in own:
                _add(reached, record.lines)
            is_complete = all(record.is_complete for record in own + shared)
            digests = dict(files[file] for file in needed if file in files)
            self.tests[result.test] = MappedTest(result, reached if is_complete else None, kind != "marked", digests)
        return True

    def tests_known_to_reach(self, file: str, lines: Iterable[int]) -> set[str]:
        bits = sum(1 << line for line in set(lines))

        def reaches(own: Mapping[str, int] | None) -> bool:
            return bool(own and own.get(file, 0) & bits)

        if reaches(self.by_all):
            return set(self.tests)
        in_pytest = reaches(self.in_pytest)
        return {name for name, test in self.tests.items() if reaches(test.lines) or (in_pytest and test.runs_in_pytest)}

    @property
    def tests_that_may_reach_anything(self) -> set[str]:
        return {name for name, test in self.tests.items() if test.lines is None}


def _name_in_torch(file: str) -> str | None:
    """An overlay's files lie in its own folder, and behind its links in the installed one."""
    torch = installed_torch()
    for root in (f"{torch}/", f"{torch.resolve()}/"):
        if file.startswith(root):
            return f"torch/{file.removeprefix(root)}"
    return f"torch/{file.partition('/helpers/torch/')[2]}" if "/helpers/torch/" in file else None
