"""Which device a recipe runs on."""

from rankwise.parity.runs.devices import Device
from rankwise.parity.runs.xla import Xla
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe


def device_class(recipe: Recipe) -> type[Device]:
    if recipe.device not in (None, "xla"):
        raise UsageError(f"unknown device {recipe.device!r}: it is xla, or left out for the ranks' own CPU or GPU")
    return Xla if recipe.device else Device
