"""A repository's commits as revisions. `git bisect` runs in a work tree of its own."""

import os
import re
from pathlib import Path

from rankwise.records.errors import UsageError
from rankwise.revisions.bisection import DoesNotBuild, Installation, Rate
from rankwise.revisions.commands import git, run_logged


class Commits:
    """The commits between two ends, checked out in a temporary clone."""

    def __init__(self, repository: Path, good: str, bad: str, build: str | None, work: Path) -> None:
        top = git(repository, "rev-parse", "--absolute-git-dir").stdout.strip()
        self.good, self.bad = (self._resolve(repository, name) for name in (good, bad))
        is_ancestor = not git(repository, "merge-base", "--is-ancestor", self.good, self.bad, check=False).returncode
        if self.good == self.bad or not is_ancestor:
            raise UsageError(f"the good commit {good} must be an ancestor of the bad one, {bad}")
        self.build = build
        self.tree = work / "tree"
        self.log = work / "build.log"
        self.identity = [top, build or ""]
        # A clone that borrows the objects, unlike `git worktree add`, leaves no trace in the user's repository.
        git(work, "clone", "--quiet", "--shared", "--no-checkout", top, str(self.tree))

    @staticmethod
    def _resolve(repository: Path, name: str) -> str:
        found = git(
            repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}", check=False
        )
        if found.returncode:
            raise UsageError(f"{repository} has no commit {name}")
        return found.stdout.strip()

    def describe(self, revision: str) -> str:
        return git(self.tree, "show", "--no-patch", "--format=%h %s", revision).stdout.strip()

    def prepare(self, revision: str) -> Installation:
        git(self.tree, "checkout", "--quiet", "--force", "--detach", revision)
        git(self.tree, "clean", "--quiet", "-ffd")  # Ignored files stay, so that builds are incremental.
        # Bytecode is checked by size and whole seconds, so it could outlive a quick checkout.
        installation = Installation(self.tree, {"PYTHONDONTWRITEBYTECODE": "1"})
        if self.build:
            status, output = run_logged(
                ["sh", "-c", self.build], self.tree, {**os.environ, **installation.variables}, self.log
            )
            if status:
                raise DoesNotBuild(output.strip().rpartition("\n")[2] or f"exit status {status}")
        return installation

    def search(self, rate: Rate) -> tuple[str, str, list[str]]:
        output = git(self.tree, "bisect", "start", "--no-checkout", self.bad, self.good).stdout
        while not re.search(r"is the first '?bad'? commit|only 'skip'ped commits left", output):
            revision = git(self.tree, "rev-parse", "BISECT_HEAD").stdout.strip()
            step = git(self.tree, "bisect", rate(revision), revision, check=False)
            if step.returncode not in (0, 2):
                raise UsageError(f"git bisect: {step.stderr.strip()}")
            output = step.stdout
        bad = git(self.tree, "rev-parse", "refs/bisect/bad").stdout.strip()
        suspects = git(self.tree, "rev-list", "--reverse", bad, "--not", "--glob=refs/bisect/good-*").stdout.split()
        good = git(self.tree, "rev-parse", f"{suspects[0]}^").stdout.strip()
        return good, bad, suspects[:-1]
