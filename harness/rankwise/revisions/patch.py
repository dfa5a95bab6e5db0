"""Take a patch to a pytorch checkout, and apply its Python part to an overlay."""

import glob
import re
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
_NOT_PRODUCT = re.compile(r"^(test|docs|benchmarks)/")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")


@dataclass(frozen=True)
class Applied:
    files: list[str]
    set_aside: list[str]


def checkout_changes(checkout: Path) -> str:
    """What a working tree has that its HEAD lacks: staged, unstaged and new files."""
    top = Path(git(checkout, "rev-parse", "--show-toplevel").stdout.strip())
    new = git(top, "ls-files", "-z", "--others", "--exclude-standard", "torch").stdout.split("\0")[:-1]
    additions = [git(top, *_DIFF, "--no-index", "--", "/dev/null", name, check=False).stdout for name in new]
    return "".join([git(top, *_DIFF, "HEAD").stdout, *additions])


def apply_to_overlay(patch: str, root: Path) -> Applied:
    """`root` is an empty folder."""
    git(root, "init", "--quiet")  # Or git would look for a repository above it.
    patch = patch if patch.endswith("\n") else patch + "\n"
    paths = _paths(patch, root)
    for path in paths:
        if ".." in PurePosixPath(path).parts or path.startswith("/"):
            raise UsageError(f"the patch names {path}, which is outside a checkout")
        if _NEEDS_A_BUILD.search(path) and not _NOT_PRODUCT.match(path):
            raise UsageError(f"the patch changes {path}, which needs a rebuild of torch (C++ or generated code)")
    aside = [path for path in paths if _NOT_INSTALLED.search(path)]
    files = [path for path in paths if path not in aside]
    if not files:
        raise UsageError(f"the patch changes nothing under torch/, only {', '.join(aside[:5])}")
    make_overlay(root, files)
    only = [f"--include={glob.escape(path)}" for path in files]
    applied = git(root, "apply", "--whitespace=nowarn", *only, stdin=patch, check=False)
    if applied.returncode:
        complaint = applied.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise UsageError(f"the patch does not apply to {installed_torch()}: {complaint}")
    return Applied(files, aside)


def _paths(patch: str, root: Path) -> list[str]:
    # A rename is listed under its new name only; the reversed patch gives the old one.
    listings = [git(root, "apply", "--numstat", "-z", *flags, stdin=patch, check=False) for flags in ([], ["-R"])]
    if listings[0].returncode:
        raise UsageError(f"this is not a patch as git writes it: {listings[0].stderr.strip().removeprefix('error: ')}")
    return list(dict.fromkeys(row.split("\t", 2)[2] for done in listings for row in done.stdout.split("\0") if row))
