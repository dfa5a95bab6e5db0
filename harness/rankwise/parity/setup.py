"""What all stages of a check share, and the versions of the model that are made from it."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch
from torch import nn

from rankwise.internals.distributed import default_group, own_buffers
from rankwise.internals.dynamo import forbid_suppression
from rankwise.internals.modes import NoRandomness, Probe, float64_throughout, widen
from rankwise.internals.trees import copy_with, tensors
from rankwise.parity.apply import apply_recipe, lower_precision, to_bfloat16
from rankwise.parity.case import Call, Case
from rankwise.parity.devices import Device, device_class
from rankwise.parity.jitter import jittered, last_place_changed
from rankwise.parity.observation import Turn, schedule
from rankwise.parity.rule import FULL, HALF, Precision
from rankwise.parity.subject import Context, Subject
from rankwise.parity.watch import Watch
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe


@dataclass
class Traits:
    """What the check has learnt about the model. It is the same on every rank."""

    draws: bool = False
    half_precision: bool = False
    # Each rank runs its own reference, since the model communicates or reads its rank.
    per_rank: bool = False
    # Why the working dtype stands in for float64.
    no_float64: str | None = None
    sharding_changes_draws: bool = False


class Setup:
    def __init__(self, case: Case, recipe: Recipe, world: World) -> None:
        self.case, self.recipe, self.world = case, recipe, world
        self.lowered = recipe.dtype == "bfloat16"
        self.home = Device(world.device)
        self.target = device_class(recipe)(world.device)
        self.traits = Traits()
        self.idle_autocast = False
        self.ties: list[list[str]] = []
        self.calls = self._share_calls()
        self.turns = schedule(len(self.calls[0]), not recipe.eval, recipe.steps)

    def _share_calls(self) -> list[list[Call]]:
        """Every dp rank's calls. The ranks of a tp group all take their first member's."""
        world = self.world
        lower = to_bfloat16 if self.lowered else lambda tensor: tensor
        mine = [copy_with(call, lambda tensor: lower(tensor.cpu())) for call in self.case.new_calls(world.data_rank)]
        pickled = world.everyone(cloudpickle.dumps(mine) if world.size > 1 and world.rank % world.tp == 0 else b"")
        calls = [mine if r == world.rank else cloudpickle.loads(pickled[r]) for r in range(0, world.size, world.tp)]
        if len(counts := {len(theirs) for theirs in calls}) > 1:
            raise UsageError(f"inputs() must give every dp rank the same number of calls, not {sorted(counts)}")
        return calls

    @property
    def precision(self) -> Precision:
        return replace(HALF, in_parts=not self.lowered) if self.traits.half_precision else FULL

    def call(self, turn: Turn, data_rank: int) -> Call:
        call = self.calls[data_rank][turn.call]
        if not turn.round:
            return call
        return copy_with(call, lambda tensor: jittered(tensor, turn.round, self.traits.half_precision))

    def data_is_the_same_everywhere(self) -> bool:
        first, *others = ([tensor for _, tensor in tensors(calls)] for calls in self.calls)
        return bool(others) and all(len(first) == len(o) and all(map(torch.equal, first, o)) for o in others)

    def probe(self) -> None:
        """Run the plain model once on every rank, to learn its traits."""
        subject, probe = self.plain(), Probe()
        self.case.check_plan(subject.model)
        names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in subject.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self.ties = [group for group in names.values() if len(group) > 1]
        subject.contexts.append(lambda: probe)
        for turn in self.turns[: len(self.calls[0])]:
            subject.execute(subject.prepare(self.call(turn, self.world.data_rank), turn)[1], turn, self.world.data_rank)
        seen = self.world.everyone((probe.draws, probe.half_precision or self.lowered, probe.communicates))
        self.traits = Traits(*map(any, zip(*seen, strict=True)))  # type: ignore[arg-type]
        if self.traits.draws and self.world.device.type == "cuda":
            self.traits.no_float64 = "on a GPU, the random numbers depend on the dtype"

    def plain(self, averaged: bool = False, draws: bool = True) -> Subject:
        """The model as built, in the working dtype."""
        model = self.home.place(self.case.new_model())
        if self.lowered:
            lower_precision(model, self.recipe, under_fsdp=False)
        on_dp_group = functools.partial(default_group, self.world.data_group)
        contexts: list[Context] = [on_dp_group, self._autocast, *_randomness(draws), _never_compiled]
        group = self.world.data_group if averaged and self.world.shape.data_ranks > 1 else None
        return Subject(model, self.home, self.case.loss, contexts, average_over=group)

    def exact(self, averaged: bool, draws: bool) -> Subject:
        """The model in float64. Its stand-in is the working dtype, with every number one rounding error away."""
        subject = self.plain(averaged, draws)
        nudged = functools.partial(last_place_changed, half_precision=self.traits.half_precision)
        subject.convert = nudged if self.traits.no_float64 else widen
        for parameter in subject.model.parameters():
            parameter.data = subject.convert(parameter.data)
        if self.traits.no_float64:
            return subject
        for module in subject.model.modules():
            for store in (own_buffers(module), vars(module)):
                store.update({name: widen(value) for name, value in store.items() if type(value) is torch.Tensor})
        subject.contexts[1] = float64_throughout
        return subject

    def parallel(self, watch: Watch, draws: bool = True) -> Subject:
        """The model under the recipe; compiled if `watch` has a backend."""
        case, world = self.case, self.world
        model = self.target.place(case.new_model())
        if self.lowered:
            lower_precision(model, self.recipe, under_fsdp=self.recipe.sharding in ("fsdp1", "fsdp2"))
        model = apply_recipe(model, case, self.recipe, world, watch)
        contexts = [case.context or contextlib.nullcontext, *_randomness(draws)]
        contexts.append(_unsuppressed if watch.backend else _never_compiled)
        shard = case.shard_inputs
        subject = Subject(model, self.target, case.loss, contexts, tp_group=world.mesh["tp"].get_group(), watch=watch)
        subject.shard_inputs = (lambda call: shard(call, world.mesh)) if shard else None
        return subject

    @functools.cached_property
    def _autocast(self) -> Context:
        """The autocast that `context()` switches on, without whatever else it does."""
        kind = self.world.device.type
        with warnings.catch_warnings(record=True) as warned, contextlib.ExitStack() as stack:
            warnings.simplefilter("always")
            stack.enter_context((self.case.context or contextlib.nullcontext)())
            if torch.is_autocast_enabled(kind):
                return functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
            # Without a GPU, autocast for one only warns.
            disabled = any("Disabling" in str(warning.message) for warning in warned)
            self.idle_autocast = disabled or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        return contextlib.nullcontext


def _randomness(draws: bool) -> list[Context]:
    return [] if draws else [NoRandomness]


def _never_compiled() -> contextlib.AbstractContextManager[Any]:
    """What a model compiles by itself would otherwise be compared with itself."""
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def _unsuppressed() -> contextlib.AbstractContextManager[None]:
    forbid_suppression()
    return contextlib.nullcontext()
