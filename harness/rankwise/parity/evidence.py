"""Gather the proof that a recipe was really in effect on this rank."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals import dynamo
from rankwise.internals.distributed import AsyncCollectiveTensor, own_tensors
from rankwise.internals.trees import leaves, marked_dynamic, tensors
from rankwise.parity.layout import TENSOR, Layout
from rankwise.parity.shapes import ShapeHistory, Signature
from rankwise.parity.turns import Turn
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Kind, Proof

PENDING_INPUT = "a pending collective entered a compiled block"
BACKWARD_DREW = "backward drew random numbers"


@dataclass(frozen=True)
class Gap:
    """A way in which the check would have been empty."""

    kind: Kind
    message: str
    turn: Turn | None = None


def is_on_tensor_axis(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and TENSOR in (tensor.device_mesh.mesh_dim_names or ())


class Evidence:
    """`begin` and `end` frame each call. In between, the hooks that were put on the model report here."""

    def __init__(self, recipe: Recipe, compiles: bool, limit_hits: Sequence[str] = ()) -> None:
        self.recipe, self.compiles, self.limit_hits = recipe, compiles, limit_hits
        self.has_tensor_axis = Layout.of(recipe).tensor_ranks > 1
        self.history: ShapeHistory | None = None
        self.graphs: set[dynamo.Graph] = set()
        self.gaps: list[Gap] = []
        self.clues: set[str] = set()
        self.tp_parameters = self.tp_inputs = self.device_executions = 0
        self.fallbacks: tuple[str, ...] = ()
        self.exercised = self.recomputed = self.must_recompute = False
        self.inner_blocks: dict[str, nn.Module] = {}
        self.begin()

    def begin(self) -> None:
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

    @contextlib.contextmanager
    def watching_graphs(self) -> Iterator[None]:
        dynamo.forbid_suppression()
        with dynamo.watching_graphs(self._compiled, self._executed):
            yield

    def see_sharding(self, model: nn.Module) -> None:
        if self.has_tensor_axis:
            self.tp_parameters = sum(map(is_on_tensor_axis, model.parameters()))

    def see_inputs(self, call: Any) -> None:
        if self.has_tensor_axis:
            self.tp_inputs = max(self.tp_inputs, sum(is_on_tensor_axis(tensor) for _, tensor in tensors(call)))

    def see_block(self, name: str, block: nn.Module, inside_unit: bool) -> None:
        if not self.compiles:
            block.register_forward_pre_hook(lambda *_: self.entered.add(name))
        elif inside_unit and any(True for _ in block.parameters()):
            self.inner_blocks[name] = block

    def see_checkpoint(self, block: nn.Module, traced: bool) -> None:
        """Inside a compiled region, a counting hook would break the graph."""

        def entered(*_: Any) -> None:
            self.recomputed |= self.in_backward

        self.must_recompute |= any(parameter.requires_grad for parameter in block.parameters())
        if not traced:
            block.register_forward_pre_hook(entered)

    def see_compiled(self, name: str, unit: nn.Module) -> None:
        dynamo.around_compiled_calls(unit, functools.partial(self._call_unit, name))

    def _call_unit(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.recomputed |= self.in_backward
        if not self.in_backward:
            self._see_arguments(name, (args, kwargs))
        before = len(self._executions)
        output = function(*args, **kwargs)
        if len(self._executions) == before and not _passes_through((args, kwargs), output):
            self._idle.append(name)
        return output

    def see_device(self, turn: Turn, executions: int, fallbacks: tuple[str, ...]) -> None:
        """After a call on a device that could leave all the work to the CPU."""
        self.device_executions += executions
        self.fallbacks = fallbacks
        if not executions:
            self.gaps.append(Gap("uncompiled", f"{self.recipe.device} executed nothing", turn))

    def _see_arguments(self, name: str, arguments: Any) -> None:
        for path, value in leaves(arguments):
            if isinstance(value, AsyncCollectiveTensor):
                self.clues.add(PENDING_INPUT)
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
        if not self.compiles:
            return
        self.graphs.update(self._executions)
        self.recomputed |= turn.training and any(graph.checkpointed for graph in self._executions)
        idle = self._idle + sorted(self.inner_blocks.keys() & entered_in_eager - self._covered)
        if idle or not self._executions or self.limit_hits:
            reasons = [*self.limit_hits, *dynamo.graph_breaks()] or ["Dynamo skipped it, or is switched off"]
            how = "partly in eager" if self._executions and not idle else "in eager"
            self.gaps.append(
                Gap("uncompiled", f"{idle[0] if idle else 'the model'} ran {how}: {_gist(reasons[0])}", turn)
            )
        elif self.dynamic != "off":
            self._judge_shapes(turn)

    @property
    def dynamic(self) -> str:
        """The least dynamic setting among the graphs, since a case that compiles by itself has its own."""
        settings = {graph.dynamic for graph in self.graphs}
        return next((setting for setting in ("off", "auto", "on") if setting in settings), "off")

    def _judge_shapes(self, turn: Turn) -> None:
        self.history = self.history or ShapeHistory(all_dynamic=self.dynamic == "on")
        signature = Signature((turn.training, *self._arguments), tuple(self._sizes), frozenset(self._marked))
        if not self.history.must_reuse(signature, bool(self._compilations)):
            return
        self.exercised = True
        if self._compilations:
            guards = list(Counter(dynamo.failed_guards()) - self._guards_before) or ["unknown"]
            failed = "; ".join(dict.fromkeys(guard.splitlines()[0] for guard in guards if guard))
            self.gaps.append(Gap("recompile", f"a dynamic size compiled again; failed guard: {failed}", turn))
        elif not any(graph.symbols for graph in self._executions):
            self.gaps.append(Gap("recompile", "sizes changed, but no graph had a symbolic input", turn))

    def final_gaps(self) -> list[Gap]:
        gaps = list(self.gaps)
        if self.has_tensor_axis and not (self.tp_parameters or self.tp_inputs):
            gaps.append(Gap("error", "nothing was sharded: no parameter or input is a DTensor on the tp axis"))
        if self.must_recompute and not self.recipe.eval and not self.recomputed:
            gaps.append(Gap("uncompiled" if self.compiles else "error", "checkpointing recomputed nothing"))
        return gaps

    def proof(self) -> Proof:
        return Proof(
            graphs=len(self.graphs),
            graph_breaks=sum(dynamo.graph_breaks().values()) if self.compiles else 0,
            symbolic_dims=max((graph.symbols for graph in self.graphs), default=0),
            dynamic_shapes="off" if self.dynamic == "off" else "proven" if self.exercised else "not exercised",
            tp_parameters=self.tp_parameters,
            recomputed=self.recomputed,
            device_executions=self.device_executions,
            fallbacks=self.fallbacks,
            tp_inputs=self.tp_inputs,
            backends=tuple(sorted({graph.backend for graph in self.graphs})),
        )


def _passes_through(arguments: Any, output: Any) -> bool:
    """An identity, such as dropout in evaluation, has nothing to compile."""
    given, returned = ({id(tensor) for _, tensor in tensors(value)} for value in (arguments, output))
    return bool(returned) and returned <= given


def _gist(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    return "\n".join(line for line in lines if not line.startswith(("Hint:", "For more details")))[:600]
