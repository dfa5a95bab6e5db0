"""Watch what Dynamo compiles and what really runs."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import nn
from torch._dynamo import trace_rules
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters, guard_failures

from rankwise.internals.caches import graph_caches_in
from rankwise.internals.modes import is_narrow

Backend = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Graph:
    """What is known of one graph that Dynamo has compiled."""

    backend: str
    # The `dynamic` that it was compiled with: auto, on or off.
    dynamic: str
    symbols: int
    checkpointed: bool
    # Whether any of its tensors has fewer bits than float32.
    low_precision: bool


def backend_names() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


@contextlib.contextmanager
def watching_graphs(
    compiled: Callable[[Graph], None], executed: Callable[[Graph, Sequence[Any]], None]
) -> Iterator[None]:
    """Report each graph that any backend compiles meanwhile, and from then on each time that it runs."""
    call_backend = OutputGraph.call_user_compiler

    def compile_graph(output: Any, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Backend:
        nodes = list(module.graph.nodes)
        values = [node.meta.get("example_value") for node in nodes if node.op == "placeholder"]
        sizes = [size for value in [*values, *example_inputs] for size in getattr(value, "shape", ())]
        config = torch._dynamo.config
        dynamic = ("auto" if config.automatic_dynamic_shapes else "off") if config.assume_static_by_default else "on"
        low_precision = _has_low_precision(module)
        function: Backend = call_backend(output, module, example_inputs)
        # Counted afterwards, since a backend may specialise a size as well.
        symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
        checkpointed = any("tag_activation_checkpoint" in str(node.target) for node in nodes)
        # Under DDP, Dynamo puts a method of its own around the backend.
        compiler = getattr(getattr(output.compiler_fn, "__self__", None), "backend_compile_fn", output.compiler_fn)
        backend = getattr(compiler, "__name__", "unnamed")
        graph = Graph(backend, dynamic, len(symbols), checkpointed, low_precision)
        compiled(graph)

        def run(*args: Any) -> Any:
            executed(graph, args)
            return function(*args)

        return run

    with mock.patch.object(OutputGraph, "call_user_compiler", compile_graph):
        yield


def _has_low_precision(module: torch.fx.GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    values = (node.meta.get("example_value") for graph in graphs for node in graph.nodes)
    return any(isinstance(each, torch.Tensor) and is_narrow(each.dtype) for each in values)


def compiled_modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are compiled: by `torch.compile`, by `.compile()`, or through their forward."""
    if isinstance(model, OptimizedModule) or model._compiled_call_impl or _is_compiled(model.forward):
        yield path, model
    else:
        for name, child in model.named_children():
            yield from compiled_modules(child, f"{path}.{name}".lstrip("."))


def _is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def around_compiled_calls(module: Any, around: Callable[..., Any]) -> None:
    """From outside the compiled region, call `around(function, args, kwargs)` in place of the module's function."""
    name = "_compiled_call_impl" if module._compiled_call_impl else "forward"
    function = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: around(function, args, kwargs))


class _LimitListener(logging.Handler):
    """A log handler that keeps Dynamo's warnings of its recompile limit."""

    def __init__(self, hits: list[str]) -> None:
        super().__init__()
        self.hits = hits

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "torch._dynamo hit config." in message:
            self.hits.append("\n".join(message.splitlines()[:3]))


@contextlib.contextmanager
def strict_compiler(caches: Path) -> Iterator[list[str]]:
    """Reset Dynamo, and have it hide no error and draw eager's random numbers. Yields hits of the recompile limit."""
    torch._dynamo.reset()
    counters.clear()
    hits: list[str] = []
    logger = logging.getLogger("torch._dynamo.convert_frame")
    listener = _LimitListener(hits)
    logger.addHandler(listener)
    try:
        with (
            torch._dynamo.config.patch(suppress_errors=False),
            torch._inductor.config.patch(fallback_random=True),
            graph_caches_in(caches),
            # Only for a metric, Dynamo flushes the CPU's caches and times each new guard: a tenth of a small compile.
            mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0),
        ):
            yield hits
    finally:
        logger.removeHandler(listener)


def compiled_autograd(compiler: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A block in which a backward is traced as one graph, which `compiler` gets."""
    return torch._dynamo.compiled_autograd._enable(compiler)


def symbolic_arguments(names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """A block in which these integer arguments of a compiled function are symbolic from its first call on."""
    sources = ",".join(f"L['{name}']" for name in names)
    patch: contextlib.AbstractContextManager[None] = torch.compiler.config.patch(dynamic_sources=sources)  # type: ignore[attr-defined]
    return patch


@contextlib.contextmanager
def around_compiling(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, call these around each compile of a frame or of a backward, and around each tuning of a kernel."""
    handler = torch._dynamo.callback_handler
    start = handler.register_start_callback(lambda _: before())
    end = handler.register_end_callback(lambda _: after())
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Dynamo was reset meanwhile.
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


def forbid_suppression() -> None:
    """Make Dynamo raise its errors. Call it before each call: `build()` or `context()` may have suppressed them."""
    torch._dynamo.config.suppress_errors = False


def graph_breaks() -> dict[str, int]:
    return dict(counters["graph_break"]) or dict(counters["unimplemented"])


def failed_guards() -> list[str]:
    return [str(failure) for failures in guard_failures.values() for failure in failures]


def make_traceable(module: nn.Module) -> None:
    """Give a module of torch's, such as Sequential, a forward that Dynamo enters. It starts no frame in theirs."""
    base: Any = type(module)
    if trace_rules.check(base.forward):

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return base.forward(self, *args, **kwargs)

        module.__class__ = type(base.__name__, (base,), {"forward": forward, "_rankwise": True})


def unwrap_error(error: BaseException) -> BaseException:
    """The backend's own error, where Dynamo or Inductor has wrapped one."""
    inner = getattr(error, "inner_exception", None)
    return unwrap_error(inner) if isinstance(inner, BaseException) else error


def first_cause(error: BaseException) -> BaseException:
    """The exception that began it all. Dynamo wraps with `from None`, which leaves only the context."""
    error = unwrap_error(error)
    cause = error.__cause__ or (error.__context__ if isinstance(error, TorchDynamoException) else None)
    return first_cause(cause) if cause else error


def traced_stack(error: BaseException) -> list[Any]:
    """The user's frames that Dynamo was tracing when it failed."""
    return list(getattr(error, "real_stack", None) or ())
