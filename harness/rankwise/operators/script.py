"""Write a script that needs only torch, and fails for as long as a fault is there."""

import functools
import inspect
import os
import re
from collections.abc import Sequence

import torch

from rankwise.internals.modes import source_of_no_randomness
from rankwise.judge.rule import FULL, HALF
from rankwise.operators import placing
from rankwise.operators.options import Options
from rankwise.operators.outcome import Outcome
from rankwise.operators.sample import Sample, source_text
from rankwise.operators.trials import PARTIAL, Trial
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend
from rankwise.ranks.seeds import DEFAULT_SEED, hash_seed
from rankwise.records.files import template
from rankwise.records.findings import Reason, TensorKind


def script_for(trials: Sequence[Trial], outcome: Outcome, options: Options, title: str, ranks_backend: Backend) -> str:
    """The script for a fault. The last of the trials is the one that fails."""
    has_partial = any(PARTIAL in placed for trial in trials for placed in trial.placements)
    last = trials[-1].samples[0]
    first_wrong = outcome.findings[0] if outcome.findings else None
    is_half = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in last.tensors)
    device = "cpu" if ranks_backend == "gloo" else "cuda"
    # Where ranks were lost, nobody said in which pass.
    runs_backward = outcome.in_backward if outcome.where else any(tensor.requires_grad for tensor in last.tensors)
    if first_wrong is None:
        compares = ""
    else:
        compares = "shards" if first_wrong.reason in (Reason.LOCAL_SHAPE, Reason.INCOMPLETE) else "values"
    return template(__package__, "script.py.jinja").render(
        title=title.replace("\\", "/").replace('"', "'"),
        prelude=last.prelude,
        place=_without_types(inspect.getsource(placing.place)) if has_partial else "",
        no_randomness=source_of_no_randomness() if last.randomness_off and not options.backend else "",
        # A random output's shape and dtype still count.
        random_outputs=[] if outcome.has_wrong_metadata else list(outcome.random_outputs),
        mesh=tuple(size for _, size in options.mesh.axes),
        options=options,
        device=device,
        backend_config=BACKEND_CONFIGS[ranks_backend],
        function="compiled" if options.backend else "plain",
        trials=trials,
        backward=runs_backward,
        gradient_dim=trials[-1].gradient_dim,
        changes_inputs=first_wrong is not None and first_wrong.kind == TensorKind.BUFFER,
        compares=compares,
        tolerance=(HALF if is_half else FULL).floor,
        tensors=functools.partial(_tensors, device=device),
        placements=lambda trial: ", ".join(f"[{', '.join(placed)}]" for placed in trial.placements),
        start_ranks=source_of_start(options),
    )


def source_of_start(options: Options, launches_twice: bool = False) -> str:
    """A script's end, which calls its `run(rank, folder)` on ranks with the hash seeds that those of `ops` have."""
    hash_seeds = [hash_seed(DEFAULT_SEED, rank, os.environ) for rank in range(options.mesh.world_size)]
    return (
        template(__package__, "start_ranks.py.jinja")
        .render(launches_twice=launches_twice, hash_seeds=hash_seeds)
        .rstrip()
    )


def _without_types(source: str) -> str:
    body = re.sub(r"  # type: .*", "", source).splitlines()[1:]
    return "\n".join(["def place(whole, mesh, placements):", *body])


def _tensors(sample: Sample, device: str) -> str:
    where = "" if device == "cpu" else f', device="{device}"'

    def one(tensor: torch.Tensor) -> str:
        gradient = ", requires_grad=True" if tensor.requires_grad else ""
        return f"torch.tensor({source_text(tensor.tolist())}, dtype={tensor.dtype}{where}{gradient})"

    return ", ".join(map(one, sample.tensors))
