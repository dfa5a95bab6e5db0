"""Draw a training check: the loss curves, and the gradient error of each step."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rankwise.records.errors import UsageError
from rankwise.records.verdict import Verdict

_MARKERS = {"reference": "o", "parallel": "x", "compiled": "+"}


def draw_steps(verdict: Verdict, path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, errors = figure.subplots(2, sharex=True)
    for colour, (stage, marker) in enumerate(_MARKERS.items()):
        records = [record for record in verdict.steps if record.stage == stage]
        steps = [record.step for record in records]
        style = {"marker": marker, "label": stage, "color": f"C{colour}"}
        losses.plot(steps, [record.loss for record in records], **style)
        if stage != "reference":
            errors.plot(steps, [record.error_ratio for record in records], **style)
    errors.axhline(1, color="red", linestyle="--", label="allowed")
    errors.set_yscale("symlog", linthresh=1e-2)
    errors.set(xlabel="step", ylabel="worst gradient error ÷ allowed\n(at identical weights)", ylim=(0, None))
    errors.xaxis.set_major_locator(MaxNLocator(integer=True))
    losses.set_ylabel("loss")
    losses.set_title(verdict.headline, fontsize=10, parse_math=False)
    for axes in (losses, errors):
        axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
