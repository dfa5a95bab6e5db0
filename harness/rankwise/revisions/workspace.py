"""A copy of the user's folder that has the patch's test files. The user's own stays as it is."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rankwise.records.errors import UsageError
from rankwise.revisions.commands import git
from rankwise.revisions.patch import Patch

_PYTEST_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
# Beside the folders of tests, a larger file is linked and not copied.
_MAX_COPIED_BYTES = 1 << 20


@dataclass(frozen=True)
class Workspace:
    """Where one side's tests run. Where nothing would differ, that is the user's folder itself."""

    # The user's folder, and the one that stands in for it.
    original: Path
    copy: Path
    # The patch's test files that it has.
    applied: tuple[str, ...] = ()
    # Why each of the others does not apply, by the file's path in the copy.
    refused: tuple[tuple[Path, str], ...] = ()

    @classmethod
    def make(cls, patch: Patch, folder: Path) -> "Workspace":
        """Make the copy in `folder`, which does not exist yet, and apply the patch's test files."""
        here = Path.cwd()
        is_checkout = _is_torch(here / "torch")
        if not (patch.tests or is_checkout):
            return cls(here, here)
        base = _base(patch.tests)
        settings = (each for each in (base, *base.parents) if any((each / name).is_file() for name in _PYTEST_SETTINGS))
        original = next(settings, base)
        copy = folder / original.name
        copied = {base / PurePosixPath(path).parts[0] for path in patch.tests}
        try:
            _mirror(original, copy, base, copied)
        except OSError as error:
            raise UsageError(f"cannot copy the tests in {base}: {error}") from None
        root = copy / base.relative_to(original)
        git(root, "init", "--quiet")  # Or git would look for a repository above it.
        errors = {path: _apply(patch, path, root) for path in patch.tests}
        applied = tuple(path for path, error in errors.items() if not error)
        if not (applied or is_checkout) and not any((root / path).exists() for path in patch.tests):
            return cls(here, here)
        return cls(original, copy, applied, tuple((root / path, why) for path, why in errors.items() if why))

    @property
    def directory(self) -> Path:
        """The folder in the copy that stands for the current one."""
        return self.copy / Path.cwd().relative_to(self.original)

    def locate(self, file: str) -> Path:
        """Where the tests find one of the user's files."""
        path = Path(file)
        return self.copy / path.relative_to(self.original) if path.is_relative_to(self.original) else path

    def argument(self, word: str) -> str:
        """Translate one of pytest's arguments. A path into the user's folder leads into the copy."""
        name, mark, rest = word.partition("::")
        if self.copy == self.original or not (os.path.isabs(name) or name.startswith("..")):
            return word
        for path in (Path(os.path.abspath(name)), Path(name).resolve()):
            if path.is_relative_to(self.original):
                return f"{self.copy / path.relative_to(self.original)}{mark}{rest}"
        return f"{os.path.abspath(name)}{mark}{rest}"


def _base(tests: Sequence[str]) -> Path:
    """The folder that the patch's paths start from. It is above the current one if that is among the tests."""
    here = Path.cwd()
    tops = {PurePosixPath(path).parts[0] for path in tests}
    if any((here / top).exists() for top in tops):
        return here
    for folder in (here, *here.parents):
        above = folder.parent
        signs = [above / ".git", above / "torch", *((above / path).parent for path in tests if path.count("/") > 1)]
        if folder.name in tops and any(sign.exists() for sign in [*signs, *(above / path for path in tests)]):
            return above
    return here


def _is_torch(folder: Path) -> bool:
    """Whether it is a checkout's sources, which would be imported in place of the torch that each side is given."""
    return folder.name == "torch" and (folder / "__init__.py").exists()


def _mirror(source: Path, target: Path, base: Path, copied: set[Path]) -> None:
    """Copy the tests and the small files, and link the rest, which may be many gigabytes."""
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name == ".git" or _is_torch(entry):
            continue
        if base.is_relative_to(entry):
            _mirror(entry, target / entry.name, base, copied)
        elif entry in copied and entry.is_dir():
            shutil.copytree(entry, target / entry.name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
            for folder, _, _ in os.walk(target / entry.name):
                os.chmod(folder, 0o700)  # The user's may be read-only.
        elif (
            entry.is_file()
            and os.access(entry, os.R_OK)
            and (entry in copied or entry.stat().st_size <= _MAX_COPIED_BYTES)
        ):
            shutil.copy(entry, target / entry.name)
        else:
            (target / entry.name).symlink_to(entry)


def _apply(patch: Patch, path: str, root: Path) -> str | None:
    """Give the copy one test file as the patch leaves it. Returns why that is impossible, if it is."""
    target = root / path
    if not target.resolve().is_relative_to(root.resolve()):
        return "it is behind a link"
    error = patch.apply([path], root)
    # The folder may be the author's, and have the change already.
    if not error or not patch.apply([path], root, "--reverse", "--check"):
        return None
    if patch.checkout and (patch.checkout / path).is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copy(patch.checkout / path, target)
        return None
    return error
