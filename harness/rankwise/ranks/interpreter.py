"""Start a new interpreter as a parent, or as a rank that cannot be a fork."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from rankwise.ranks.protocol import INSPECT_SIGNAL, RankStart


def command(*arguments: str) -> list[str]:
    """The command line of a new interpreter that runs this package, with the flags of this one."""
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    return [sys.executable, *flags, "-P", "-m", "rankwise.ranks", *arguments]


def with_hash_seed(environment: Mapping[str, str], hash_seed: int) -> dict[str, str]:
    return {**environment, "PYTHONHASHSEED": str(hash_seed)}


def exec_new_interpreter(start: RankStart) -> NoReturn:
    """Replace this fork by a new interpreter, which is the same rank."""
    signal.signal(INSPECT_SIGNAL, signal.SIG_IGN)
    for descriptor in (start.messages, start.stacks, start.commands):
        os.set_inheritable(descriptor, True)
    file = Path(start.config.folder, f"start-{start.config.rank}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps(start))
    os.chdir(start.startup.directory)
    os.execve(sys.executable, command("rank", str(file)), with_hash_seed(start.environment, start.config.hash_seed))
