"""Name the module that is to blame for the first wrong tensor."""

from collections.abc import Collection, Sequence

from torch import nn

from rankwise.judge.shard import Key
from rankwise.records.findings import TensorKind
from rankwise.records.verdict import Location


def sequential_names(modules: dict[str, nn.Module]) -> set[str]:
    """The names of the modules that hand each child's output straight to the next child."""
    return {name for name, module in modules.items() if isinstance(module, nn.Sequential)}


def blame(first_wrong: Key, tapped: Sequence[Key], sequentials: Collection[str]) -> Location:
    """The module at fault, and what went wrong there. It needs no model, and leaves the source line open.

    `tapped` is what the taps recorded, in order. `first_wrong` is the first of those that disagrees, or if they all
    agree, the first wrong result of the model.
    """
    kind, name = first_wrong
    if kind == TensorKind.OUTPUT:
        return Location(name if first_wrong in tapped else "", "output")
    parent, _, own_name = name.rpartition(".")
    if kind == TensorKind.OUTPUT_GRAD:
        # The gradient that arrives at this output is wrong, so blame what handled it last: the module that ran next,
        # if that is known to have taken this very output.
        following = _next_module(name, tapped)
        if following and parent in sequentials:
            return Location(following, "backward")
        return Location(name, "gradient of the output")
    if kind in (TensorKind.GRAD, TensorKind.BUFFER):
        return Location(parent, f"{kind} {own_name}")
    return Location("", str(first_wrong))


def _next_module(name: str, tapped: Sequence[Key]) -> str | None:
    """The module that finished next, other than those that contain this one."""
    finished = [key.name for key in tapped if key.kind == TensorKind.OUTPUT]
    later = finished[finished.index(name) + 1 :] if name in finished else []
    return next((other for other in later if other and not name.startswith(f"{other}.")), None)
