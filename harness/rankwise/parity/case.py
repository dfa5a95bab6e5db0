"""A case: a model, its inputs, and how to shard both."""

import contextlib
import fnmatch
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rankwise.parity.errors import describe_error, user_line
from rankwise.records.errors import UsageError

Call = Any
BUILD_SEED = 0
# Each dp rank adds its number to this.
_INPUTS_SEED = 1000


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def split_call(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's positional and keyword arguments."""
    if isinstance(call, Mapping):
        return (), dict(call)
    return (call if type(call) is tuple else (call,)), {}


def _call_hook(name: str, hook: Callable[[], Any]) -> Any:
    """Call one of the user's hooks. An exception in it is a wrong case, not a verdict."""
    try:
        return hook()
    except UsageError:
        raise
    except Exception as error:
        place = f" at {line}" if (line := user_line(error)) else ""
        raise UsageError(f"{name}() raised {describe_error(error).splitlines()[0]}{place}") from error


@dataclass(frozen=True)
class Case:
    """The user's hooks, which docs/check.md describes."""

    build: Callable[[], nn.Module]
    inputs: Callable[[], Iterable[Call]]
    tp_plan: Mapping[str, Any] | None = None
    parallelize: Callable[[nn.Module, DeviceMesh], nn.Module] | None = None
    shard_inputs: Callable[[Call, DeviceMesh], Call] | None = None
    loss: Callable[[Any], torch.Tensor] | None = None
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None
    # Not the user's: `explain` attaches its observers with it.
    after_sharding: Callable[[nn.Module], nn.Module] = lambda model: model
    # For an `hf:` case: a `build` for the meta device, and why a tp degree cannot be used, as `: a reason`.
    build_on_meta: Callable[[], nn.Module] | None = None
    why_no_tp: Callable[[int], str] = lambda degree: ""
    # Whether `parallelize` applies a TP plan of the model's own.
    applies_own_plan: bool = False
    # That of a built-in case which needs another axis than dp and tp.
    default_mesh: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.build, nn.Module):
            raise UsageError("build must be a function that returns a new module, not a module")
        for name in ("build", "inputs", "parallelize", "shard_inputs", "loss", "context"):
            hook = getattr(self, name)
            if not callable(hook) and (hook is not None or name in ("build", "inputs")):
                raise UsageError(f"{name} must be a function, not {type(hook).__name__}")
        if not isinstance(self.tp_plan, Mapping | None):
            raise UsageError(f"the TP plan must be a dict of module names, not {type(self.tp_plan).__name__}")

    @property
    def has_tp_plan(self) -> bool:
        return bool(self.tp_plan) or self.applies_own_plan

    @property
    def can_shard(self) -> bool:
        return bool(self.tp_plan or self.parallelize or self.shard_inputs)

    def new_model(self) -> nn.Module:
        seed_all(BUILD_SEED)
        model = _call_hook("build", self.build)
        if not isinstance(model, nn.Module):
            raise UsageError(f"build() must return a torch.nn.Module, not {type(model).__name__}")
        mark = object()
        if vars(model).setdefault("_rankwise_builds", mark) is not mark:
            raise UsageError("build() must return a new module each time, but it returned the same one again")
        return model

    def new_calls(self, data_rank: int) -> list[Call]:
        seed_all(_INPUTS_SEED + data_rank)
        calls = _call_hook("inputs", self.inputs)
        if isinstance(calls, torch.Tensor | Mapping | str) or not isinstance(calls, Iterable):
            raise UsageError(f"inputs() must return a list of calls, not {type(calls).__name__}")
        calls = list(calls)
        if not calls:
            raise UsageError("inputs() is empty: there is nothing to check")
        return calls

    def check_plan(self, model: nn.Module) -> None:
        """Refuse a name in the TP plan that matches no module. torch would only warn, and shard nothing."""
        paths = [name.split(".") for name, _ in model.named_modules(remove_duplicate=False)]
        for key in self.tp_plan or ():
            atoms = str(key).split(".")
            if not any(len(path) == len(atoms) and all(map(fnmatch.fnmatch, path, atoms)) for path in paths):
                known = ", ".join(".".join(path) for path in paths[1:7])
                raise UsageError(f"the TP plan's {key!r} matches no module (the model has: {known}, ...)")
