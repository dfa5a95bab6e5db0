"""The evidence that every block ran as a compiled graph, and that dynamic shapes reused their graphs."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from rankwise.internals import dynamo
from rankwise.internals.distributed import AsyncCollectiveTensor, own_tensors
from rankwise.internals.trees import leaves, marked_dynamic, tensors
from rankwise.parity.evidence.features import RecomputationEvidence
from rankwise.parity.evidence.shapes import CallShapes, ShapeHistory
from rankwise.parity.evidence.unproven import Unproven
from rankwise.parity.iterations import Iteration
from rankwise.parity.wording import Message
from rankwise.usage.meter import Meter

_MAX_REASON_LENGTH = 600


@dataclass
class _IterationLog:
    """What the compiled regions did in one iteration."""

    guards_failed_before: Counter[str] = field(default_factory=lambda: Counter(dynamo.failed_guards()))
    graphs_compiled: int = 0
    # The modules that compiled for arguments that were like earlier ones in all but their values.
    compiled_again: list[str] = field(default_factory=list)
    executed: list[dynamo.Graph] = field(default_factory=list)
    # The compiled modules that ran no graph, and the blocks that took part in a graph of the whole model.
    ran_in_eager: list[str] = field(default_factory=list)
    blocks_in_graphs: set[str] = field(default_factory=set)
    # The compiled modules' arguments, as the parts of `CallShapes`.
    structure: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    marked_dynamic: set[int] = field(default_factory=set)

    def guards(self) -> str:
        """The guards that have failed in this iteration."""
        guards = list(Counter(dynamo.failed_guards()) - self.guards_failed_before) or ["unknown"]
        return "; ".join(dict.fromkeys(guard.splitlines()[0] for guard in guards if guard))

    def add_argument(self, module: str, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.marked_dynamic |= {len(self.sizes) + dim for dim in marked_dynamic(value)}
            self.sizes += value.shape
            self.structure.append((module, path, value.ndim, value.dtype, value.requires_grad, value.is_contiguous()))
        else:
            self.structure.append((module, path, value if isinstance(value, int | float | str) else type(value)))


class CompileEvidence:
    """Watches one compiled model. `begin` and `end` frame each iteration."""

    def __init__(self, recomputation: RecomputationEvidence, limit_hits: Sequence[str], meter: Meter) -> None:
        """`limit_hits` is the list to which Dynamo adds a message when it hits its recompile limit."""
        self.graphs: set[dynamo.Graph] = set()
        self.unproven: list[Unproven] = []
        self.got_pending_collective = False
        self._recomputation = recomputation
        self._limit_hits = limit_hits
        self._meter = meter
        self._blocks_in_model: dict[str, nn.Module] = {}
        self._shapes: ShapeHistory | None = None
        self._had_to_reuse_a_graph = False
        self._seen_calls: set[str] = set()
        # For each module that has once compiled again for equal shapes, the words for that.
        self.compiled_again: dict[str, str] = {}
        self._log = _IterationLog()

    def watch_compiled(self, name: str, module: nn.Module) -> None:
        """Require a compiled module to run a graph whenever it is called."""
        dynamo.around_compiled_calls(module, functools.partial(self._call_compiled, name))

    def watch_block_in_model(self, name: str, block: nn.Module) -> None:
        """Require a block of a model that is compiled as a whole to take part in a graph. Its parameters show that."""
        if any(True for _ in block.parameters()):
            self._blocks_in_model[name] = block

    @contextlib.contextmanager
    def watching_graphs(self) -> Iterator[None]:
        dynamo.forbid_suppression()
        with dynamo.watching_graphs(self._on_compile, self._on_execution):
            yield

    def begin(self) -> None:
        self._log = _IterationLog()

    def end(self, iteration: Iteration, entered_in_eager: set[str]) -> None:
        """Judge the iteration that `begin` started. Only the blocks that eager entered in it had to run."""
        log = self._log
        self.graphs.update(log.executed)
        if iteration.training and any(graph.checkpointed for graph in log.executed):
            self._recomputation.recomputed = True
        left_out = (self._blocks_in_model.keys() & entered_in_eager) - log.blocks_in_graphs
        in_eager = [*log.ran_in_eager, *sorted(left_out)]
        if in_eager or not log.executed or self._limit_hits:
            reasons = [*self._limit_hits, *dynamo.graph_breaks(), "Dynamo skipped it, or is switched off"]
            template = Message.RAN_PARTLY_IN_EAGER if log.executed and not in_eager else Message.RAN_IN_EAGER
            message = template.format(
                module=in_eager[0] if in_eager else "the model", reason=_without_hints(reasons[0])
            )
            self.unproven.append(Unproven("uncompiled", message, iteration))
            return
        for name in dict.fromkeys(log.compiled_again):
            message = Message.RECOMPILED_ALIKE.format(module=name, guards=log.guards())
            # Once may be a cache that the first call has filled.
            if name in self.compiled_again or log.compiled_again.count(name) > 1:
                self.unproven.append(Unproven("recompile", message, iteration))
            self.compiled_again[name] = message
        if self._dynamic != "off":
            self._judge_shapes(iteration)

    @property
    def dynamic_shapes(self) -> Literal["off", "proven", "not exercised"]:
        if self._dynamic == "off":
            return "off"
        return "proven" if self._had_to_reuse_a_graph else "not exercised"

    @property
    def _dynamic(self) -> str:
        """The least dynamic setting among the graphs, since a case that compiles by itself has its own."""
        settings = {graph.dynamic for graph in self.graphs}
        return next((setting for setting in ("off", "auto", "on") if setting in settings), "off")

    def _call_compiled(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a compiled module. An exception in this very frame is blamed on the model: see `errors.py`."""
        call = self._see_call(name, (args, kwargs))
        executed_before, compiled_before = len(self._log.executed), self._log.graphs_compiled
        with self._meter.block(name):
            output = function(*args, **kwargs)
        if call in self._seen_calls and self._log.graphs_compiled > compiled_before:
            self._log.compiled_again.append(name)
        self._seen_calls.update(filter(None, [call]))
        if len(self._log.executed) == executed_before and not _is_identity((args, kwargs), output):
            self._log.ran_in_eager.append(name)
        return output

    def _see_call(self, name: str, arguments: Any) -> str | None:
        """Note a call, and give all that may rightly decide which graph it needs. None for a recomputation."""
        self._recomputation.see_forward()
        if self._recomputation.in_backward:
            return None
        call: list[object] = [name, torch.is_grad_enabled()]
        for path, value in leaves(arguments):
            self.got_pending_collective |= isinstance(value, AsyncCollectiveTensor)
            self._log.add_argument(name, path, value)
            call += [
                self._log.structure[-1],
                type(value),
                *(getattr(value, each, None) for each in ("shape", "placements")),
            ]
        return repr(call)

    def _on_compile(self, graph: dynamo.Graph) -> None:
        self._log.graphs_compiled += 1

    def _on_execution(self, graph: dynamo.Graph, arguments: Sequence[Any]) -> None:
        self._log.executed.append(graph)
        given = set(map(id, arguments))
        for name in self._blocks_in_model.keys() - self._log.blocks_in_graphs:
            modules = self._blocks_in_model[name].modules()
            if any(id(tensor) in given for module in modules for tensor in own_tensors(module)):
                self._log.blocks_in_graphs.add(name)

    def _judge_shapes(self, iteration: Iteration) -> None:
        log = self._log
        if self._shapes is None:
            self._shapes = ShapeHistory(all_dynamic=self._dynamic == "on")
        shapes = CallShapes((iteration.training, *log.structure), tuple(log.sizes), frozenset(log.marked_dynamic))
        if not self._shapes.must_reuse(shapes, log.graphs_compiled > 0):
            return
        self._had_to_reuse_a_graph = True
        if log.graphs_compiled:
            self.unproven.append(Unproven("recompile", Message.RECOMPILED.format(guards=log.guards()), iteration))
        elif not any(graph.symbols for graph in log.executed):
            self.unproven.append(Unproven("recompile", Message.NO_SYMBOLIC_INPUT, iteration))


def _is_identity(arguments: Any, output: Any) -> bool:
    """Whether a call only returned its arguments, as dropout does in evaluation. That has nothing to compile."""
    given = {id(tensor) for _, tensor in tensors(arguments)}
    returned = {id(tensor) for _, tensor in tensors(output)}
    return bool(returned) and returned <= given


def _without_hints(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    return "\n".join(line for line in lines if not line.startswith(("Hint:", "For more details")))[:_MAX_REASON_LENGTH]
