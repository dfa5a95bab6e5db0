"""Programs that have a service start the work, which then does not inherit the filter."""

import os

from rankwise.records.errors import UsageError

_IN_THE_ALLOCATION = "run audit inside the allocation, as in: srun --ntasks 1 rankwise audit -- torchrun ..."
_IN_THE_CONTAINER = "run audit inside the container"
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
