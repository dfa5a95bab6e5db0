"""The frame of every script: it starts ranks as `ops` had them, and calls the `check` that a trial has written."""

import inspect
import os
import re
from collections.abc import Callable

from rankwise.internals import lockstep
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend
from rankwise.ranks.seeds import DEFAULT_SEED, hash_seed
from rankwise.records.files import template


def device_of(ranks_backend: Backend) -> str:
    return "cpu" if ranks_backend == "gloo" else "cuda"


def source_of(function: Callable[..., object]) -> str:
    return re.sub(r"  # type: .*", "", inspect.getsource(function))


def script_for(
    title: str, check: str, outcome: Outcome, options: OpsOptions, ranks_backend: Backend, needs_lockstep: bool = False
) -> str:
    """`check` is the source of a generator `check(folder, lockstep)`, which yields after each call."""
    # Without it, collectives that differ may pass by chance.
    needs_lockstep |= outcome.symptom == COLLECTIVES_DIFFER
    return template(__package__, "script.py.jinja").render(
        title=title.replace("\\", "/").replace('"', "'"),
        check=check.strip(),
        lockstep=inspect.getsource(lockstep).split('"""', 2)[2].strip() if needs_lockstep else "",
        device=device_of(ranks_backend),
        backend_config=BACKEND_CONFIGS[ranks_backend],
        timeout=options.timeout,
        hash_seeds=[hash_seed(DEFAULT_SEED, rank, os.environ) for rank in range(options.mesh.world_size)],
        launches_twice=outcome.in_second_launch,
    )
