"""Find the first revision at which a command fails as it does at the bad end."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Protocol

from rankwise.records.errors import UsageError
from rankwise.records.files import replace_text
from rankwise.revisions.commands import run_logged
from rankwise.revisions.failure import Attempt
from rankwise.revisions.overlay import isolated_environment

Rating = Literal["good", "bad", "skip"]
Rate = Callable[[str], Rating]


class DoesNotBuild(Exception):
    """A revision cannot be installed or built."""


@dataclass(frozen=True)
class Installation:
    """Where the command runs for one revision, and the variables that it needs for that."""

    folder: Path
    variables: dict[str, str]


class Revisions(Protocol):
    """What is bisected: torch's releases, or a repository's commits."""

    good: str
    bad: str
    # What, besides the two ends and the command, makes this the same bisection as an interrupted one.
    identity: list[str]

    def describe(self, revision: str) -> str: ...

    def prepare(self, revision: str) -> Installation: ...

    def search(self, rate: Rate) -> tuple[str, str, list[str]]:
        """The last good revision, the first known bad one, and the skipped ones between them."""


@dataclass(frozen=True)
class BisectResult:
    """What a bisection found. `undecided` are the skipped revisions just before the first bad one."""

    last_good: str
    first_bad: str
    undecided: list[str]
    skipped: dict[str, str]
    report: str


class Bisection:
    """One bisection. It saves each revision's result, so that the same command resumes it."""

    def __init__(
        self, revisions: Revisions, command: Sequence[str], seconds: float, work: Path, say: Callable[[str], None]
    ) -> None:
        self.revisions = revisions
        self.command = command
        self.seconds = seconds
        self.work = work
        self.say = say
        self.attempts: dict[str, Attempt] = {}
        self.skipped: dict[str, str] = {}

    def run(self, state_folder: Path) -> BisectResult:
        revisions = self.revisions
        key = json.dumps([revisions.good, revisions.bad, self.command, revisions.identity])
        self.state = state_folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        state_folder.mkdir(parents=True, exist_ok=True)
        if self.state.exists():
            self.attempts = {name: Attempt(**row) for name, row in json.loads(self.state.read_text()).items()}
            self.say(f"resuming: {len(self.attempts)} revisions were already run")
        try:
            self._check_ends()
        except UsageError:
            self.state.unlink()  # The user will change something, so these results must not be reused.
            raise
        good, bad, undecided = revisions.search(self._rate)
        self.state.unlink()
        return BisectResult(good, bad, undecided, self.skipped, self._disabled_report(good, bad, undecided))

    def _check_ends(self) -> None:
        """Run both ends. The bad end's failure becomes the `target` that later revisions are compared with."""
        describe = self.revisions.describe
        self.target = self._attempt(self.revisions.bad)
        if self.target.status in (0, None, 125, 126, 127):
            why = "the command passes" if self.target.status == 0 else self.target.error
            raise UsageError(f"the bad end ({describe(self.revisions.bad)}) shows no failure to follow: {why}")
        self.say(f"{describe(self.revisions.bad)}: bad; following: {self.target.error}")
        good = self._attempt(self.revisions.good)
        if good.status != 0:
            raise UsageError(f"the good end ({describe(self.revisions.good)}) is not good: {good.error}")
        self.say(f"{describe(self.revisions.good)}: good")

    def _attempt(self, revision: str) -> Attempt:
        if revision not in self.attempts:
            try:
                installation = self.revisions.prepare(revision)
                # Each revision gets compile caches of its own. `prepare` decides about bytecode.
                environment = isolated_environment(self.work / "caches" / revision)
                del environment["PYTHONDONTWRITEBYTECODE"]
                log = self.work / "command.log"
                status, output = run_logged(
                    self.command, installation.folder, environment | installation.variables, log, self.seconds
                )
                attempt = Attempt.read(status, f"timed out after {self.seconds:g} s" if status is None else output)
            except DoesNotBuild as error:
                attempt = Attempt(None, [f"does not build: {error}"], [])
            self.attempts[revision] = attempt
            replace_text(self.state, json.dumps({name: asdict(each) for name, each in self.attempts.items()}))
        return self.attempts[revision]

    def _rate(self, revision: str) -> Rating:
        attempt = self._attempt(revision)
        rating: Rating
        if attempt.status == 0:
            rating = "good"
        elif attempt.fails_like(self.target):
            rating = "bad"
        else:
            rating = "skip"
            self.skipped[revision] = (
                attempt.error if attempt.status is None else f"fails in another way: {attempt.error}"
            )
        self.say(f"{self.revisions.describe(revision)}: {rating} {self.skipped.get(revision, '')}".strip())
        return rating

    def _disabled_report(self, good: str, bad: str, undecided: list[str]) -> str:
        """The text of a DISABLED issue for the failure."""
        describe = self.revisions.describe
        test = self.target.tests[-1] if self.target.tests else ""
        if "::" in test:
            _, *classes, name = test.partition("[")[0].split("::")
        else:
            script = next((word for word in self.command if word.endswith(".py")), self.command[0])
            classes = []
            name = re.sub(r"\W", "_", Path(script).stem)
        lines = [
            f"DISABLED {name} ({'.'.join(['__main__', *classes[-1:]])})",
            "",
            f"Platforms: {'mac' if sys.platform == 'darwin' else sys.platform}",
            "",
            f"Last good: {describe(good)}",
            f"First bad: {describe(bad)}",
            *(f"Or the skipped: {describe(revision)}" for revision in undecided),
            "",
            "Error:",
            "",
            f"    {self.target.error}",
            "",
            "To reproduce:",
            "",
            f"    {shlex.join(self.command)}",
        ]
        return "\n".join(lines)
