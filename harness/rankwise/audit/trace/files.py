"""What the keeper saw of the script's files. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileUse:
    """A file that the script opened at `at_ns`, to write it anew or to read it."""

    path: str
    at_ns: int
    size: int = 0
    modified_ns: int = 0
