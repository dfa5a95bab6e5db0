"""Write a script that needs only torch, and fails for as long as a fault is there."""

import functools
import inspect
import re
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import torch

from rankwise.internals.modes import source_of_no_randomness
from rankwise.judge.rule import FULL, HALF
from rankwise.operators import placing
from rankwise.operators.options import Options
from rankwise.operators.outcome import Outcome
from rankwise.operators.sample import Sample, written
from rankwise.operators.trials import PARTIAL, Trial
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend


def script_for(trials: Sequence[Trial], outcome: Outcome, options: Options, title: str, ranks_backend: Backend) -> str:
    """The last trial is the one at fault."""
    template = files(__package__).joinpath("script.py.jinja").read_text(encoding="utf-8")
    has_partial = any(PARTIAL in placed for trial in trials for placed in trial.placements)
    last, symptom = trials[-1].samples[0], outcome.symptom
    is_half = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in last.tensors)
    device = "cpu" if ranks_backend == "gloo" else "cuda"
    page: jinja2.Template = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True)
    return page.render(
        title=title.replace("\\", "/").replace('"', "'"),
        prelude=last.prelude,
        place=_without_types(inspect.getsource(placing.place)) if has_partial else "",
        no_randomness=source_of_no_randomness() if last.randomness_off and not options.backend else "",
        # Their shapes still count.
        random_outputs=list(outcome.random_outputs) if " of the " not in symptom else [],
        mesh=tuple(size for _, size in options.mesh.axes),
        options=options,
        device=device,
        backend_config=BACKEND_CONFIGS[ranks_backend],
        function="compiled" if options.backend else "plain",
        trials=trials,
        # Where ranks were lost, nobody said in which part.
        backward=outcome.where.startswith("backward")
        or (not outcome.where and any(t.requires_grad for t in last.tensors)),
        gradient_dim=trials[-1].gradient_dim,
        changes_inputs=symptom.endswith("changed input"),
        judges="shards" if "local shape" in symptom else "values" if outcome.kind == "mismatch" else "",
        tolerance=(HALF if is_half else FULL).floor,
        tensors=functools.partial(_tensors, device=device),
        placements=lambda trial: ", ".join(f"[{', '.join(placed)}]" for placed in trial.placements),
    )


def _without_types(source: str) -> str:
    body = re.sub(r"  # type: .*", "", source).splitlines()[1:]
    return "\n".join(["def place(whole, mesh, placements):", *body])


def _tensors(sample: Sample, device: str) -> str:
    where = "" if device == "cpu" else f', device="{device}"'

    def one(tensor: torch.Tensor) -> str:
        gradient = ", requires_grad=True" if tensor.requires_grad else ""
        return f"torch.tensor({written(tensor.tolist())}, dtype={tensor.dtype}{where}{gradient})"

    return ", ".join(map(one, sample.tensors))
