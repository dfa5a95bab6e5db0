"""Record what each module gets and gives in one step, in forward and in backward."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.models import Model
from rankwise.audit.agent.probes.fingerprints import content_fingerprint, projections
from rankwise.audit.trace.events import Port, Tap, TappedModules
from rankwise.capture.source import SourceLines
from rankwise.internals import distributed, dynamo, training
from rankwise.internals.trees import map_tensors, tensors

_MAX_VECTORS = 8192
_MAX_TENSORS = 4


class TapProbe:
    """Records modules' inputs and outputs while `is_on`. With `compiled_only`, it stays outside compiled code."""

    def __init__(self, context: Context, compiled_only: bool) -> None:
        self.context = context
        self.compiled_only = compiled_only
        self.is_on = False
        self._tapped: set[nn.Module] = set()
        self._sources: list[SourceLines] = []
        self._definitions: dict[str, str] = {}
        self._labels: list[int] = []
        # In the order of their first calls: the width, the vectors of all calls, and whether all were finite.
        self._seen: dict[tuple[str, Port, str], tuple[int, torch.Tensor, bool]] = {}

    def attach(self, model: Model) -> None:
        modules = innermost = model.modules()
        if self.compiled_only:
            modules = {model.plain(path): module for path, module in dynamo.compiled_modules(model.root)}
        modules = {name: module for name, module in modules.items() if module not in self._tapped}
        self._tapped.update(modules.values())
        for name, module in modules.items():
            code = getattr(inspect.unwrap(distributed.class_as_built(innermost[name]).forward), "__code__", None)  # type: ignore[attr-defined]
            if code:
                self._definitions[name] = f"{code.co_filename}:{code.co_firstlineno}"
            if self.compiled_only:
                dynamo.around_compiled_calls(module, functools.partial(self._around_compiled, name))
            else:
                module.register_forward_pre_hook(functools.partial(self._before, name), prepend=True, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._after, name))
        if not self.compiled_only:
            self._sources.append(SourceLines(modules))

    def result(self) -> TappedModules:
        store = self.context.store
        taps = [Tap(*key, width, store.put(vectors), finite) for key, (width, vectors, finite) in self._seen.items()]
        lines = {name: line for sources in self._sources for name, line in sources.lines.items()}
        return TappedModules(taps, self._definitions | lines, self._labels)

    @property
    def _is_recording(self) -> bool:
        return self.is_on and torch.is_grad_enabled() and not self.context.in_backward

    def _around_compiled(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_recording:
            self._tap(name, Port.INPUT, Port.INPUT_GRAD, (args, kwargs))
        output = function(*args, **kwargs)
        self._after(name, None, args, output)
        return output

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The module gets aliases, so that their gradients hold only what it passes on. Recomputation must too."""
        if not self.is_on or not torch.is_grad_enabled():
            return None
        alias = functools.cache(lambda tensor: tensor.view_as(tensor))
        aliased = map_tensors(lambda t: alias(t) if _can_alias(t) else t, (args, kwargs))
        if self._is_recording:
            self._tap(name, Port.INPUT, Port.INPUT_GRAD, aliased)
        return aliased

    def _after(self, name: str, module: nn.Module | None, args: Any, output: Any) -> None:
        if self._is_recording:
            self._tap(name, Port.OUTPUT, Port.OUTPUT_GRAD, output)

    def _tap(self, name: str, port: Port, gradient_port: Port, value: Any) -> None:
        floats = [(path, tensor) for path, tensor in tensors(value) if tensor.is_floating_point() and tensor.ndim]
        for path, tensor in floats[:_MAX_TENSORS]:
            self._record(name, port, path, tensor)
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(self._record, name, gradient_port, path))

    def _record(self, name: str, port: Port, path: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or (isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements)):
            return
        with self.context.own_work():
            local = distributed.local_shard(training.local_tensor(tensor)).values
            if not local.numel():
                return
            width, vectors, is_finite = self._seen.get((name, port, path), (local.shape[-1], None, True))
            fresh = projections(local.reshape(-1, local.shape[-1]))
            vectors = fresh if vectors is None else torch.cat([vectors, fresh])
            longest = vectors[vectors.norm(dim=1).topk(min(len(vectors), _MAX_VECTORS)).indices]
            # Minus infinity is a mask's fill.
            is_finite = is_finite and bool(local.float().max() < torch.inf)
            self._seen[name, port, path] = width, longest, is_finite

    def see_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        labels = args[1] if len(args) > 1 else kwargs.get("target")
        if self._is_recording and type(labels) is torch.Tensor and not labels.is_floating_point():
            with self.context.own_work():
                self._labels.append(content_fingerprint(labels.clamp(min=0)))
        return original(*args, **kwargs)


def _can_alias(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.requires_grad and tensor.layout == torch.strided
