"""A patch to a pytorch checkout: its Python part, which goes into an overlay, and its tests."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rankwise.records.errors import UsageError
from rankwise.revisions.commands import git
from rankwise.revisions.overlay import installed_torch, make_overlay

_NEEDS_A_BUILD = re.compile(
    r"\.(c|cc|cpp|cxx|h|hpp|cu|cuh|hip|mm|metal|cmake|so)$|CMakeLists\.txt$"
    r"|^(aten|c10|caffe2|third_party|torchgen|tools/autograd|torch/csrc)/.*(?<!\.md)$"
)
_NOT_INSTALLED = re.compile(r"^(?!torch/)|\.(md|rst|in)$")
_NOT_BUILT = re.compile(r"^(tests?|docs|benchmarks)/")
_TEST = re.compile(r"^(?!torch/)(.*/)?(tests?/|(test_[^/]*|conftest)\.py$)")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--binary", "--src-prefix=a/", "--dst-prefix=b/")


@dataclass(frozen=True)
class Patch:
    """The text of a patch, and the paths that it changes."""

    text: str
    paths: tuple[str, ...]
    # The working tree whose changes these are.
    checkout: Path | None = None

    @property
    def torch_files(self) -> list[str]:
        return [path for path in self.paths if not _NOT_INSTALLED.search(path)]

    @property
    def tests(self) -> list[str]:
        return [path for path in self.paths if _TEST.search(path)]

    @property
    def test_helpers(self) -> list[str]:
        """The part of `torch_files` that only tests use. Where there is no other, it is the fix itself."""
        helpers = [path for path in self.torch_files if path.startswith("torch/testing/_internal/")]
        return helpers if helpers != self.torch_files else []

    def overlay(self, paths: Sequence[str], root: Path) -> None:
        """Make a torch in `root` that has the changes to these files."""
        git(root, "init", "--quiet")  # Or git would look for a repository above it.
        make_overlay(root, paths)
        if error := self.apply(paths, root):
            raise UsageError(f"the patch does not apply to {installed_torch()}: {error}")

    def apply(self, paths: Sequence[str], root: Path, *flags: str) -> str | None:
        """Apply the changes to these files. Returns git's error, if it has one."""
        only = [f"--include={glob.escape(path)}" for path in paths]
        done = git(root, "apply", "--whitespace=nowarn", *flags, *only, stdin=self.text, check=False)
        return done.stderr.strip().rpartition("\n")[2].removeprefix("error: ") if done.returncode else None


def checkout_top(checkout: Path) -> Path:
    return Path(git(checkout, "rev-parse", "--show-toplevel").stdout.strip())


def checkout_changes(top: Path) -> str:
    """What a working tree has that its HEAD lacks: staged, unstaged, and new files of torch or of its tests."""
    untracked = git(top, "ls-files", "-z", "--others", "--exclude-standard").stdout.split("\0")[:-1]
    new = [name for name in untracked if name.startswith("torch/") or _TEST.search(name)]
    additions = [git(top, *_DIFF, "--no-index", "--", "/dev/null", name, check=False).stdout for name in new]
    return "".join([git(top, *_DIFF, "HEAD").stdout, *additions])


def apply_to_overlay(text: str, root: Path, checkout: Path | None = None) -> Patch:
    """Check a patch, and make a patched torch in the empty folder `root`."""
    git(root, "init", "--quiet")  # Or git would look for a repository above it.
    text = text if text.endswith("\n") else text + "\n"
    patch = Patch(text, _paths(text, root), checkout)
    for path in patch.paths:
        if ".." in PurePosixPath(path).parts or path.startswith("/"):
            raise UsageError(f"the patch names {path}, which is outside a checkout")
        if _NEEDS_A_BUILD.search(path) and not _NOT_BUILT.match(path):
            raise UsageError(f"the patch changes {path}, which needs a rebuild of torch (C++ or generated code)")
    if not patch.torch_files:
        raise UsageError(f"the patch changes nothing under torch/, only {', '.join(patch.paths[:5])}")
    patch.overlay(patch.torch_files, root)
    return patch


def _paths(patch: str, root: Path) -> tuple[str, ...]:
    # A rename is listed under its new name only; the reversed patch gives the old one.
    listings = [git(root, "apply", "--numstat", "-z", *flags, stdin=patch, check=False) for flags in ([], ["-R"])]
    if listings[0].returncode:
        raise UsageError(f"this is not a patch as git writes it: {listings[0].stderr.strip().removeprefix('error: ')}")
    return tuple(dict.fromkeys(row.split("\t", 2)[2] for done in listings for row in done.stdout.split("\0") if row))
