"""What the user has asked an audit to do. It imports no torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rankwise.audit.causes import Cause


class CheckName(StrEnum):
    FINITE = "finite"
    OPTIMIZER = "optimizer"
    REPLICAS = "replicas"
    DATA = "data"
    COMPILE = "compile"
    RECOMPUTE = "recompute"
    START = "start"
    REFERENCE = "reference"
    RESUME = "resume"
    RESUME_DATA = "resume-data"


@dataclass(frozen=True)
class AuditOptions:
    command: tuple[str, ...]
    against: tuple[str, ...] | None = None
    resume_with: tuple[str, ...] | None = None
    # None for the default, which also shortens long epochs.
    steps: int | None = None
    skip: frozenset[CheckName] = frozenset()
    require: frozenset[CheckName] = frozenset()
    accept: frozenset[Cause] = frozenset()
    ignore: tuple[str, ...] = ()
    timeout: float = 600
    keep: Path | None = None
