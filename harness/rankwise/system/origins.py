"""Tell whose code a file is: the user's, or that of Python, torch, rankwise or another installed package."""

import enum
import sys
import sysconfig
from pathlib import Path

_RANKWISE = f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


class Origin(enum.Enum):
    """Whose code a file is. torch and rankwise count as themselves even when they run from a checkout."""

    USER = enum.auto()
    TORCH = enum.auto()
    RANKWISE = enum.auto()
    # Any other package in site-packages. That may be the user's too, if they have installed it.
    INSTALLED = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    # Code with no file, such as `<string>` or `<frozen os>`.
    GENERATED = enum.auto()


def origin_of(file: str) -> Origin:
    """The origin of a module's `__file__`, or of a code object's `co_filename`."""
    if file.startswith("<"):
        return Origin.GENERATED
    if file.startswith(_RANKWISE):
        return Origin.RANKWISE
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    if any(file.startswith(f"{folder}/") for folder in torch_folders):
        return Origin.TORCH
    # Before the standard library, since site-packages may be inside its folder.
    if "/site-packages/" in file or "/dist-packages/" in file:
        return Origin.INSTALLED
    if file.startswith(_STANDARD_LIBRARY):
        return Origin.STANDARD_LIBRARY
    return Origin.USER
