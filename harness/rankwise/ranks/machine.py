"""What this machine offers, and which backend follows from it."""

import os
import sys
from dataclasses import dataclass

from rankwise.internals.cuda import usable_gpus
from rankwise.ranks.protocol import Backend
from rankwise.records.errors import UsageError

BACKEND_CHOICES = ("auto", "gloo", "nccl", "gloo-cuda")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(frozen=True)
class Machine:
    """The numbers of cores and GPUs that this process may use."""

    cores: int
    gpus: int

    @classmethod
    def detect(cls) -> "Machine":
        """Count them. This imports torch."""
        return cls(usable_cores(), usable_gpus())


@dataclass(frozen=True)
class BackendPolicy:
    """The user's `--ranks-backend` and `--ranks-share-gpus`."""

    requested: str = "auto"
    share_gpus: bool = False

    def choose(self, gpus: int, ranks: int) -> tuple[Backend, str]:
        """The backend for `ranks` ranks on a machine with `gpus` GPUs, and the reason."""
        found = f"{gpus or 'no'} GPU{'s' if gpus > 1 else ''} visible"
        if self.requested == "gloo":
            return "gloo", "as --ranks-backend asks"
        if self.requested == "gloo-cuda":
            if not gpus:
                raise UsageError(f"--ranks-backend=gloo-cuda needs a GPU, but there is {found}")
            return "gloo-cuda", "as --ranks-backend asks"
        if gpus >= ranks:
            return "nccl", f"one GPU per rank, {found}"
        if gpus and self.share_gpus:
            return "nccl", f"ranks share GPUs, {found}"
        if self.requested == "nccl":
            hint = "; --ranks-share-gpus puts several ranks on one" if gpus else ""
            raise UsageError(f"--ranks-backend=nccl needs one GPU per rank ({ranks}), but there is {found}{hint}")
        return "gloo", f"too few GPUs, {found}" if gpus else found
