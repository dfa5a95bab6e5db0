"""Runs in the script's process: record each optimizer step, and in a rerun, keep to the first run's path."""

import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.audit.models import Model, find_models
from rankwise.audit.observer import Observer
from rankwise.audit.recording import Recording, save
from rankwise.audit.settings import Settings
from rankwise.audit.startup import own_work, rank_and_size, wait_for_the_end
from rankwise.capture import live
from rankwise.internals.distributed import keywords_of_module_call, reshard
from rankwise.judge.nudge import moved_by_rounding, nudged
from rankwise.judge.shard import Shard


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Recorder:
    """A parameter's n-th step is the n-th call of an optimizer that holds it. Calls within a call do not count."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.observer = settings, Observer(settings)
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.models: list[Model] = []
        self.first_run: Recording | None = None
        self.steps_taken: Counter[int] = Counter()
        self._files = itertools.count()
        self._started: set[str] = set()
        self._alarm: Any = None
        # Of the step that is being taken.
        self._outermost: Optimizer | None = None
        self._step, self._names, self._rates = 0, set[str](), dict[str, float]()
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def see_optimizer(self, optimizer: Optimizer) -> None:
        """The models are looked for at the next call of any module, when they are ready. That hook then leaves."""
        self.optimizers.append(weakref.ref(optimizer))
        rank, size = rank_and_size()
        self.settings.tell("training", rank=rank, size=size)
        if self._alarm is None:
            self._alarm = register_module_forward_pre_hook(self._before_first_call)

    def _optimized(self) -> list[torch.Tensor]:
        return [p for reference in self.optimizers if (optimizer := reference()) for p in _parameters(optimizer)]

    def _before_first_call(self, module: nn.Module, args: Any) -> None:
        self._alarm.remove()
        self._alarm = None
        torch.compiler.disable(self._start)(module)
        # torch listed this call's hooks before the observer's came, and gives a global hook no keywords.
        self.observer.enter_late(module, args, keywords_of_module_call())

    def _start(self, first_called: nn.Module | None) -> None:
        with own_work(self.settings), torch.no_grad():
            rank, size = rank_and_size()
            self.settings.tell("training", rank=rank, size=size)
            if self.settings.follows and not self.first_run:
                self.first_run = Recording(Path(self.settings.follows), rank if self.settings.same_ranks else None)
            gc.collect()  # An optimizer that was replaced may linger in a cycle.
            self.models = find_models(self._optimized(), self.models)
            for model in self.models:
                self.observer.watch(model, first_called)
            new = [piece for piece in self._weights() if piece.key.name not in self._started]
            self._started.update(piece.key.name for piece in new)
            self._follow(0, new)
            self._save(0, [] if self.settings.follows else new)

    def _weights(self, names: set[str] | None = None) -> list[Shard]:
        for model in self.models:
            reshard(model.module)
        return _named(live.weights([held for model in self.models for held in model.held()]), names)

    def _follow(self, step: int, pieces: Iterable[Shard]) -> None:
        """Overwrite the pieces with the first run's, as far as that has them."""
        if self.first_run is None:
            return
        settings, own = self.settings, self.first_run.at(step, rank_and_size()[0]).pieces
        wholes = {kind: self.first_run.whole(step, kind) for kind in ("weight", "grad")}
        for piece in pieces:
            whole = None if settings.same_ranks else wholes[piece.key.kind].get(piece.key)
            source = own.get((piece.key, piece.box)) if settings.same_ranks else piece.counterpart(whole)
            if not (source and isinstance(source.values, torch.Tensor) and isinstance(piece.values, torch.Tensor)):
                continue
            values = source.values
            if piece.key.kind == "weight" and settings.nudged:
                values = moved_by_rounding(values, settings.low_precision)
            elif piece.key.kind == "weight" and settings.round:
                values = nudged(values, settings.round, settings.low_precision)
            if values.shape == piece.values.shape:
                piece.values.copy_(values)

    def _save(self, step: int, pieces: Sequence[Shard], **facts: Any) -> None:
        save(self.settings.own_folder() / f"{next(self._files):06}.pt", step, pieces, **facts)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._outermost is not None:
            self._note_rates(optimizer)  # A container's own are stale.
            return None
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None and found_inf.item():
            return None  # A GradScaler leaves it to a fused optimizer to skip this step.
        self._outermost = optimizer
        self._step = 1 + max((self.steps_taken[id(parameter)] for parameter in _parameters(optimizer)), default=0)
        if self._step > self.settings.steps:
            self._finish()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._see_gradients(optimizer)
            return None
        evaluations = itertools.count()

        def recording() -> Any:
            loss = closure()
            if not next(evaluations):
                self._see_gradients(optimizer)
            return loss

        return ((args[0], recording, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": recording})

    def _see_gradients(self, optimizer: Optimizer) -> None:
        if self._step == 1:
            self._start(None)  # For a model that has got gradients, though no optimizer holds it.
        with own_work(self.settings), torch.no_grad():
            self.observer.exchanges.look(after_forward=False)
            names = {key: own for model in self.models for key, own in model.names().items()}
            parameters = _parameters(optimizer)
            self._names, self._rates = {name for p in parameters for name in names.get(id(p), ())}, {}
            self._note_rates(optimizer)
            gradients = live.gradients([held for model in self.models for held in model.held()])
            optimized = {name for parameter in self._optimized() for name in names.get(id(parameter), ())}
            trained = {piece.key.name for piece in gradients if piece.values is not None}
            strays = sum(id(parameter) not in names and parameter.requires_grad for parameter in parameters)
            gradients = _named(gradients, self._names)
            self._save(self._step, gradients, unheld=sorted(trained - optimized), strays=strays)
            self._follow(self._step, gradients)

    def _note_rates(self, optimizer: Optimizer) -> None:
        names = {key: own for model in self.models for key, own in model.names().items()}
        for group in optimizer.param_groups:
            rate = float(group.get("lr") or 0)
            for parameter in group["params"]:
                self._rates.update(dict.fromkeys(names.get(id(parameter), ("",)), rate))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is not self._outermost:
            return
        self._outermost = None
        with own_work(self.settings), torch.no_grad():
            weights = self._weights(self._names)
            buffers = [piece for model in self.models for piece in model.buffers()]
            facts = {"rates": self._rates, "rows": self.observer.take_rows()}
            self._save(self._step, weights + buffers, in_effect=self.observer.in_effect(self.models), **facts)
            self._follow(self._step, weights)
            self.steps_taken.update({id(parameter) for parameter in _parameters(optimizer)})
            self.settings.tell("progress", step=self._step)
            if self._step == 2:
                self.observer.exchanges.stop()
        if all(self.steps_taken[id(parameter)] >= self.settings.steps for parameter in self._optimized()):
            self._finish()

    def _finish(self) -> None:
        self.settings.tell("done")
        wait_for_the_end()


def _named(pieces: list[Shard], names: set[str] | None) -> list[Shard]:
    return [piece for piece in pieces if names is None or piece.key.name in names]
