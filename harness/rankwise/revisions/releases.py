"""torch's releases as revisions: one cached environment for each, made by uv."""

import ast
import importlib.metadata as metadata
import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

import rankwise
from rankwise.records.errors import UsageError
from rankwise.revisions.bisection import DoesNotBuild, Installation, Rate

_UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
}


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("rankwise")


def disk_use() -> str:
    environments = sorted(path for path in (cache_folder() / "environments").glob("*") if path.is_dir())
    files = (Path(top, name) for folder in environments for top, _, names in os.walk(folder) for name in names)
    # uv links one copy of a file into every environment that has it.
    sizes = {stat.st_ino: stat.st_size for stat in (file.lstat() for file in files)}
    return f"{len(environments)} cached environments use {sum(sizes.values()) / 2**30:.1f} GiB in {cache_folder()}"


def _pips_indexes() -> dict[str, str]:
    """uv reads no pip.conf and none of pip's variables. These are its own for the same, unless it has some."""
    if any(name in os.environ for name in ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE")):
        return {}
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    variables = {}
    for section, (key, name) in itertools.product(("global", "install", ":env:"), _UV_VARIABLES.items()):
        if f"{section}.{key}" in settings:
            places = ast.literal_eval(settings[f"{section}.{key}"]).split()
            # pip passes over a folder that does not exist, and uv fails.
            places = [
                each for each in places if re.match("https?:", each) or Path(each.removeprefix("file://")).exists()
            ]
            variables[name] = ("," if key == "find-links" else " ").join(places)
    variables = {name: value for name, value in variables.items() if value}
    # As pip does, it takes the best version from any of them.
    return variables | {"UV_INDEX_STRATEGY": "unsafe-best-match"} if variables else {}


def _uv(*arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    from uv import find_uv_bin

    environment = _pips_indexes() | dict(os.environ)
    return subprocess.run([find_uv_bin(), *arguments], input=stdin, env=environment, capture_output=True, text=True)


class Releases:
    """The releases between two ends, each installed into a cached environment."""

    def __init__(self, good: str, bad: str, packages: Sequence[str], progress: Callable[[str], None]) -> None:
        try:
            ends = Version(good), Version(bad)
        except InvalidVersion as error:
            raise UsageError(f"{error}; for commits, give --repo DIR") from None
        if ends[0] >= ends[1]:
            raise UsageError(f"the good release {good} must be older than the bad one, {bad}")
        self.good, self.bad = map(str, ends)
        self.packages = list(packages)
        self.progress = progress
        self.identity = [os.getcwd(), *self.packages]

    def describe(self, revision: str) -> str:
        return f"torch {revision}"

    def search(self, rate: Rate) -> tuple[str, str, list[str]]:
        good = self.good
        bad = self.bad
        between = self._between()
        skipped = []
        while between:
            middle = between.pop(len(between) // 2)
            match rate(middle):
                case "good":
                    good = middle
                    between = [v for v in between if Version(v) > Version(middle)]
                case "bad":
                    bad = middle
                    between = [v for v in between if Version(v) < Version(middle)]
                case _:
                    skipped.append(middle)
        return good, bad, sorted((v for v in skipped if Version(good) < Version(v) < Version(bad)), key=Version)

    def _between(self) -> list[str]:
        """The releases between the ends, oldest first. Asking the resolver honours the user's index and this Python."""
        self.progress("listing the releases")
        found = [self.bad]
        while True:
            wanted = f"torch>={self.good},<{Version(found[-1]).public}"
            done = _uv(
                "pip", "compile", "--quiet", "--no-deps", "--no-header", "--python", sys.executable, "-", stdin=wanted
            )
            pinned = re.search(r"torch==([^\s+]+)", done.stdout)
            if not pinned:
                raise UsageError(f"cannot list torch's releases: {' '.join(done.stderr.split())[:300]}")
            if Version(pinned[1]) <= Version(self.good):
                return found[:0:-1]
            found.append(pinned[1])

    def prepare(self, revision: str) -> Installation:
        from filelock import FileLock  # torch needs it too, so `doctor` must start without it.

        folder = cache_folder() / "environments" / f"torch-{revision}-py{sysconfig.get_python_version()}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        python = str(folder / "bin" / "python")
        own = map(Requirement, metadata.requires("rankwise") or ())
        needs = [str(need) for need in own if not need.marker and need.name != "torch"]
        self.progress(f"installing torch {revision}")
        with FileLock(f"{folder}.lock"):
            for arguments in (
                ["venv", "--allow-existing", "--python", sys.executable, str(folder)],
                ["pip", "install", "--python", python, f"torch=={revision}", *needs, *self.packages],
            ):
                done = _uv(*arguments)
                if done.returncode:
                    raise DoesNotBuild(" ".join(done.stderr.split())[-300:])
            _link_rankwise(folder)
        path = os.pathsep.join([str(folder / "bin"), os.environ.get("PATH", "")])
        return Installation(Path.cwd(), {"PATH": path, "VIRTUAL_ENV": str(folder)})


def _link_rankwise(environment: Path) -> None:
    """Give an environment this very rankwise, however that was installed."""
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (site / "rankwise").unlink(missing_ok=True)
    (site / "rankwise").symlink_to(Path(rankwise.__file__).parent)
    information = site / "rankwise-0.dist-info"
    information.mkdir(exist_ok=True)
    for name in ("METADATA", "entry_points.txt"):
        (information / name).write_text(metadata.distribution("rankwise").read_text(name) or "", encoding="utf-8")
    script = environment / "bin" / "rankwise"
    script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -P -m rankwise "$@"\n')
    script.chmod(0o755)


def clear_cache() -> None:
    shutil.rmtree(cache_folder(), ignore_errors=True)
