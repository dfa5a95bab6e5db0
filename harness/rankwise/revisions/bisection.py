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

Judgement = Literal["good", "bad", "skip"]
Judge = Callable[[str], Judgement]


class DoesNotBuild(Exception):
    pass


@dataclass(frozen=True)
class Place:
    folder: Path
    variables: dict[str, str]


class Revisions(Protocol):
    good: str
    bad: str
    # What, besides the two ends and the command, makes this the same bisection as an interrupted one.
    identity: list[str]

    def describe(self, revision: str) -> str: ...

    def prepare(self, revision: str) -> Place: ...

    def narrow(self, judge: Judge) -> tuple[str, str, list[str]]:
        """The last good revision, the first known bad one, and the skipped ones between them."""


@dataclass(frozen=True)
class Outcome:
    last_good: str
    first_bad: str
    undecided: list[str]
    skipped: dict[str, str]
    report: str


class Bisection:
    def __init__(
        self, revisions: Revisions, command: Sequence[str], seconds: float, work: Path, say: Callable[[str], None]
    ) -> None:
        self.revisions, self.command, self.seconds, self.work, self.say = revisions, command, seconds, work, say
        self.attempts: dict[str, Attempt] = {}
        self.skipped: dict[str, str] = {}

    def run(self, state_folder: Path) -> Outcome:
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
        good, bad, undecided = revisions.narrow(self._judge)
        self.state.unlink()
        return Outcome(good, bad, undecided, self.skipped, self._disabled_report(good, bad, undecided))

    def _check_ends(self) -> None:
        describe = self.revisions.describe
        self.followed = self._attempt(self.revisions.bad)
        if self.followed.status in (0, None, 125, 126, 127):
            why = "the command passes" if self.followed.status == 0 else self.followed.error
            raise UsageError(f"the bad end ({describe(self.revisions.bad)}) shows no failure to follow: {why}")
        self.say(f"{describe(self.revisions.bad)}: bad; following: {self.followed.error}")
        if (good := self._attempt(self.revisions.good)).status != 0:
            raise UsageError(f"the good end ({describe(self.revisions.good)}) is not good: {good.error}")
        self.say(f"{describe(self.revisions.good)}: good")

    def _attempt(self, revision: str) -> Attempt:
        if revision not in self.attempts:
            try:
                place = self.revisions.prepare(revision)
                # Each revision gets compile caches of its own. Bytecode is the place's business.
                environment = isolated_environment(self.work / "caches" / revision)
                del environment["PYTHONDONTWRITEBYTECODE"]
                log = self.work / "command.log"
                status, output = run_logged(
                    self.command, place.folder, environment | place.variables, log, self.seconds
                )
                attempt = Attempt.read(status, f"timed out after {self.seconds:g} s" if status is None else output)
            except DoesNotBuild as error:
                attempt = Attempt(None, [f"does not build: {error}"], [])
            self.attempts[revision] = attempt
            replace_text(self.state, json.dumps({name: asdict(each) for name, each in self.attempts.items()}))
        return self.attempts[revision]

    def _judge(self, revision: str) -> Judgement:
        attempt = self._attempt(revision)
        judgement: Judgement = "good" if attempt.status == 0 else "bad" if attempt.repeats(self.followed) else "skip"
        if judgement == "skip":
            self.skipped[revision] = (
                attempt.error if attempt.status is None else f"fails in another way: {attempt.error}"
            )
        self.say(f"{self.revisions.describe(revision)}: {judgement} {self.skipped.get(revision, '')}".strip())
        return judgement

    def _disabled_report(self, good: str, bad: str, undecided: list[str]) -> str:
        describe = self.revisions.describe
        test = self.followed.tests[-1] if self.followed.tests else ""
        if "::" in test:
            _, *classes, name = test.partition("[")[0].split("::")
        else:
            script = next((word for word in self.command if word.endswith(".py")), self.command[0])
            classes, name = [], re.sub(r"\W", "_", Path(script).stem)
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
            f"    {self.followed.error}",
            "",
            "To reproduce:",
            "",
            f"    {shlex.join(self.command)}",
        ]
        return "\n".join(lines)
