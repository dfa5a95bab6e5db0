"""Gather the proof that a recipe was really in effect on this rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals import dynamo
from rankwise.internals.distributed import own_tensors
from rankwise.internals.trees import leaves, marked_dynamic, tensors
from rankwise.parity.observation import Turn
from rankwise.parity.shapes import ShapeHistory, Signature
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Kind, Proof


@dataclass(frozen=True)
class Gap:
    """A way in which the check would have been empty."""

    kind: Kind
    message: str
    turn: Turn | None = None


class Watch:
    def __init__(self, recipe: Recipe, compiles: bool, limit_hits: Sequence[str] = ()) -> None:
        self.recipe = recipe
        self.backend: str | dynamo.Backend | None = None
        if compiles and recipe.backend:
            self.backend = dynamo.watched_backend(recipe.backend, self._compiled, self._executed)
        self.limit_hits = limit_hits
        self.history = ShapeHistory(all_dynamic=recipe.dynamic == "on")
        self.graphs: set[dynamo.Graph] = set()
        self.gaps: list[Gap] = []
        self.tp_parameters = self.device_executions = 0
        self.fallbacks: tuple[str, ...] = ()
        self.exercised = self.recomputed = self.could_recompute = False
        self.inner_blocks: dict[str, nn.Module] = {}
        self.begin()

    def begin(self) -> None:
        """Start a call."""
        self.in_backward = False
        self.entered: set[str] = set()
        self._compilations = 0
        self._executions: list[dynamo.Graph] = []
        self._idle: list[str] = []
        self._covered: set[str] = set()
        self._arguments: list[Any] = []
        self._sizes: list[int] = []
        self._marked: set[int] = set()
        self._guards_before = Counter(dynamo.failed_guards())

    def see_sharding(self, model: nn.Module) -> None:
        on_tp = [
            p for p in model.parameters() if isinstance(p, DTensor) and "tp" in (p.device_mesh.mesh_dim_names or ())
        ]
        self.tp_parameters = len(on_tp) if self.recipe.shape.size("tp") > 1 else 0

    def see_block(self, name: str, block: nn.Module, inside_unit: bool) -> None:
        self.could_recompute |= any(parameter.requires_grad for parameter in block.parameters())
        if not self.backend:
            block.register_forward_pre_hook(lambda *_: self.entered.add(name))
        elif inside_unit and any(True for _ in block.parameters()):
            self.inner_blocks[name] = block

    def count_recomputation(self, block: nn.Module) -> None:
        def entered(*_: Any) -> None:
            self.recomputed |= self.in_backward

        block.register_forward_pre_hook(entered)

    def compiled_unit(self, name: str, unit: Any) -> nn.Module:
        """Hook the result of `torch.compile`. Its own hooks run outside the compiled region."""
        before: list[int] = []

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            before.append(len(self._executions))
            if not self.in_backward:
                self._see_arguments(name, (args, kwargs))

        def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if len(self._executions) == before.pop() and not _passes_through((args, kwargs), output):
                self._idle.append(name)

        unit.register_forward_pre_hook(enter, with_kwargs=True)
        unit.register_forward_hook(leave, with_kwargs=True)
        module: nn.Module = unit
        return module

    def see_device(self, turn: Turn, executions: int, fallbacks: tuple[str, ...]) -> None:
        """After a call on a device that could leave all the work to the CPU."""
        self.device_executions += executions
        self.fallbacks = fallbacks
        if not executions:
            self.gaps.append(Gap("uncompiled", f"{self.recipe.device} executed nothing", turn))

    def _see_arguments(self, name: str, arguments: Any) -> None:
        for path, value in leaves(arguments):
            if isinstance(value, torch.Tensor):
                self._marked |= {len(self._sizes) + dim for dim in marked_dynamic(value)}
                self._sizes += value.shape
                self._arguments.append(
                    (name, path, value.ndim, value.dtype, value.requires_grad, value.is_contiguous())
                )
            else:
                self._arguments.append((name, path, value if isinstance(value, int | float | str) else type(value)))

    def _compiled(self, graph: dynamo.Graph) -> None:
        self._compilations += 1

    def _executed(self, graph: dynamo.Graph, arguments: Sequence[Any]) -> None:
        self._executions.append(graph)
        # When the whole model is compiled, a block took part in a graph if one of its parameters did.
        given = set(map(id, arguments))
        for name, block in self.inner_blocks.items():
            if name not in self._covered and any(id(t) in given for m in block.modules() for t in own_tensors(m)):
                self._covered.add(name)

    def end(self, turn: Turn, entered_in_eager: set[str]) -> None:
        """Judge the call that `begin` started."""
        if not self.backend:
            return
        self.graphs.update(self._executions)
        self.recomputed |= turn.training and any(graph.checkpointed for graph in self._executions)
        idle = self._idle + sorted(self.inner_blocks.keys() & entered_in_eager - self._covered)
        signature = Signature((turn.training, *self._arguments), tuple(self._sizes), frozenset(self._marked))
        if idle or not self._executions or self.limit_hits:
            reasons = [*self.limit_hits, *dynamo.graph_breaks()] or ["Dynamo skipped it, or is switched off"]
            what = f"{idle[0] if idle else 'the model'} ran {'partly ' * (bool(self._executions) and not idle)}in eager"
            self.gaps.append(Gap("uncompiled", f"{what}: {_gist(reasons[0])}", turn))
        elif self.recipe.dynamic != "off" and self.history.must_reuse(signature, bool(self._compilations)):
            self.exercised = True
            if self._compilations:
                guards = list(Counter(dynamo.failed_guards()) - self._guards_before) or ["unknown"]
                failed = "; ".join(dict.fromkeys(guard.splitlines()[0] for guard in guards if guard))
                self.gaps.append(Gap("recompile", f"a dynamic size compiled again; failed guard: {failed}", turn))
            elif not any(graph.symbols for graph in self._executions):
                self.gaps.append(Gap("recompile", "sizes changed, but no graph had a symbolic input", turn))

    def final_gaps(self) -> list[Gap]:
        gaps = list(self.gaps)
        if self.recipe.shape.size("tp") > 1 and not self.tp_parameters:
            gaps.append(Gap("error", "nothing was sharded: no parameter is a DTensor on the tp axis"))
        if self.recipe.ac != "none" and not self.recipe.eval and self.could_recompute and not self.recomputed:
            gaps.append(Gap("uncompiled" if self.backend else "error", "checkpointing recomputed nothing"))
        return gaps

    def proof(self) -> Proof:
        dynamic = self.backend and self.recipe.dynamic != "off"
        return Proof(
            graphs=len(self.graphs),
            graph_breaks=sum(dynamo.graph_breaks().values()) if self.backend else 0,
            symbolic_dims=max((graph.symbols for graph in self.graphs), default=0),
            dynamic_shapes=("proven" if self.exercised else "not exercised") if dynamic else "off",
            tp_parameters=self.tp_parameters,
            recomputed=self.recomputed,
            device_executions=self.device_executions,
            fallbacks=self.fallbacks,
        )


def _passes_through(arguments: Any, output: Any) -> bool:
    """An identity, such as dropout in evaluation, has nothing to compile."""
    given, returned = ({id(tensor) for _, tensor in tensors(value)} for value in (arguments, output))
    return bool(returned) and returned <= given


def _gist(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    return "\n".join(line for line in lines if not line.startswith(("Hint:", "For more details")))[:600]
