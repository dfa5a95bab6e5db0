"""Watch what Dynamo compiles and what really runs."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch import nn
from torch._dynamo import trace_rules
from torch._dynamo.utils import counters, guard_failures

Backend = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Graph:
    symbols: int
    checkpointed: bool


def backend_names() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


def watched_backend(
    backend: str | Backend, compiled: Callable[[Graph], None], executed: Callable[[Graph, Sequence[Any]], None]
) -> Backend:
    """`backend`, reporting each graph that it compiles and each time that one runs."""
    real: Backend = torch._dynamo.lookup_backend(backend)

    def compile_graph(module: torch.fx.GraphModule, example_inputs: list[Any]) -> Backend:
        nodes = list(module.graph.nodes)
        values = [node.meta.get("example_value") for node in nodes if node.op == "placeholder"]
        sizes = [size for value in [*values, *example_inputs] for size in getattr(value, "shape", ())]
        function = real(module, example_inputs)
        # Counted afterwards, since a backend may specialise a size as well.
        symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
        graph = Graph(len(symbols), any("tag_activation_checkpoint" in str(node.target) for node in nodes))
        compiled(graph)

        def run(*args: Any) -> Any:
            executed(graph, args)
            return function(*args)

        return run

    compile_graph.__name__ = getattr(backend, "__name__", str(backend))
    return compile_graph


class _LimitListener(logging.Handler):
    def __init__(self, hits: list[str]) -> None:
        super().__init__()
        self.hits = hits

    def emit(self, record: logging.LogRecord) -> None:
        if "torch._dynamo hit config." in (message := record.getMessage()):
            self.hits.append("\n".join(message.splitlines()[:3]))


@contextlib.contextmanager
def strict_compiler() -> Iterator[list[str]]:
    """A fresh Dynamo that hides no error and draws eager's random numbers. Yields each hit of the recompile limit."""
    torch._dynamo.reset()
    counters.clear()
    hits: list[str] = []
    logger, listener = logging.getLogger("torch._dynamo.convert_frame"), _LimitListener(hits)
    logger.addHandler(listener)
    try:
        with torch._dynamo.config.patch(suppress_errors=False), torch._inductor.config.patch(fallback_random=True):
            yield hits
    finally:
        logger.removeHandler(listener)


def forbid_suppression() -> None:
    """Again before each call: `build()` or `context()` may have switched it on."""
    torch._dynamo.config.suppress_errors = False


def graph_breaks() -> dict[str, int]:
    return dict(counters["graph_break"]) or dict(counters["unimplemented"])


def failed_guards() -> list[str]:
    return [str(failure) for failures in guard_failures.values() for failure in failures]


def make_traceable(module: nn.Module) -> None:
    """Dynamo starts no frame in torch's own modules, such as Sequential. Give one a forward that it does enter."""
    base: Any = type(module)
    if trace_rules.check(base.forward):

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return base.forward(self, *args, **kwargs)

        module.__class__ = type(base.__name__, (base,), {"forward": forward})


def unwrap_error(error: BaseException) -> BaseException:
    """The backend's own error, where Dynamo or Inductor has wrapped one."""
    inner = getattr(error, "inner_exception", None)
    return unwrap_error(inner) if isinstance(inner, BaseException) else error


def traced_stack(error: BaseException) -> list[Any]:
    """The user's frames that Dynamo was tracing when it failed."""
    return list(getattr(error, "real_stack", None) or ())
