"""Launches that an audit cannot follow."""

import os
import re
from collections.abc import Sequence

from rankwise.records.errors import UsageError

_IN_THE_ALLOCATION = "run audit inside the allocation, as in: srun --ntasks 1 rankwise audit -- torchrun ..."
_IN_THE_CONTAINER = "run audit inside the container"
# These have a service start the work, which then does not inherit the filter.
_REMOTE_STARTERS = {
    **dict.fromkeys(("srun", "sbatch", "qsub", "bsub", "jsrun", "aprun"), _IN_THE_ALLOCATION),
    **dict.fromkeys(("docker", "kubectl"), _IN_THE_CONTAINER),
    **dict.fromkeys(("ssh", "pdsh"), "run audit on the machine that trains, with a command that needs no ssh"),
    **dict.fromkeys(("systemd-run", "tmux"), "let it start rankwise in place of the script"),
}


def refuse_remote_start(program: str) -> None:
    name = os.path.basename(program)
    if name in _REMOTE_STARTERS:
        raise UsageError(
            f"{name} starts its tasks elsewhere, where audit cannot keep your files safe; {_REMOTE_STARTERS[name]}"
        )


def refuse_several_nodes(command: Sequence[str]) -> None:
    if match := re.search(r"(?:^| )--(?:nnodes|num[-_]machines)[ =](?:\d+:)?(?!1\b)(\d+)", " ".join(command)):
        raise UsageError(f"audit works on one node, and this launch is for {match[1]}")
