"""Note what is in effect: wrappers, compiled graphs, precision, and the marks of known bugs."""

import contextlib
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.overrides.switches import COMPRESSING_HOOKS, LOCAL_SGD_HOOKS, Switches
from rankwise.audit.agent.parameters import Parameters
from rankwise.audit.agent.probes.forwards import Forwards
from rankwise.audit.trace.events import DeclaredInput, Features, Ranks
from rankwise.internals import deepspeed, distributed, dynamo, flight_recorder, training
from rankwise.internals.fallbacks import Fallbacks
from rankwise.internals.modes import is_narrow
from rankwise.judge.checksum import checksum
from rankwise.records.clues import Clue
from rankwise.system.origins import Origin, origin_of

# Later steps reduce their gradients as these do, and reading the flight recorder takes a while.
_STEPS_WITH_REDUCTIONS_READ = 2


class FeatureProbe:
    def __init__(self, context: Context, parameters: Parameters, forwards: Forwards) -> None:
        self.context = context
        self.parameters = parameters
        self.forwards = forwards
        self.switches = Switches(context.spec.disable)
        self.clues: set[str] = set()
        self._graphs: set[dynamo.Graph] = set()
        self._graph_runs = 0
        self._fallbacks = Fallbacks()
        self._low_precision = False
        self._low_precision_reduction = False
        self._averages_models = False
        self._group_backend = ""
        self._compiled_function = ""
        self._tensor_groups: frozenset[Ranks] = frozenset()
        # For each mesh, the placements of the first tensor to enter it, whether that was an input, and its checksum.
        self._entries: dict[Any, tuple[Sequence[Any], bool, str | None]] = {}
        self._layouts: dict[Ranks, DeclaredInput] = {}
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(dynamo.watching_graphs(lambda graph: None, self._see_graph))

    def see_compilation(self, code: CodeType) -> None:
        if not self._compiled_function and origin_of(code.co_filename) in (Origin.USER, Origin.INSTALLED):
            self._compiled_function = f"{code.co_name}, {code.co_filename}:{code.co_firstlineno}"

    def _see_graph(self, graph: dynamo.Graph, arguments: Sequence[Any]) -> None:
        self._graphs.add(graph)
        self._graph_runs += 1
        self._fallbacks.see_graph_run()
        self._low_precision |= graph.low_precision
        if any(isinstance(each, distributed.AsyncCollectiveTensor) for each in arguments):
            self.clues.add(Clue.PENDING_INPUT)

    def enter_autocast(self, original: Callable[..., Any], autocast: Any) -> Any:
        result = original(autocast)
        if not torch.compiler.is_compiling():
            self._low_precision |= torch.is_autocast_enabled(autocast.device)
        return result

    def make_averager(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._averages_models = True
        original(*args, **kwargs)

    def from_local(self, original: Callable[..., Any], local: Any, mesh: Any, placements: Any, *rest: Any) -> Any:
        """A TP plan declares each input's layout here, in eager and as the compiler traces."""
        context = self.context
        is_activation = not isinstance(local, torch.nn.Parameter) and (context.in_forward or context.is_tracing())
        if is_activation and mesh not in self._entries:
            has_values = type(local) is torch.Tensor and not context.is_tracing()
            is_input = has_values and any(local is each for each in self.forwards.inputs)
            with context.own_work():
                self._entries[mesh] = placements, is_input, checksum(local) if has_values else None
        return original(local, mesh, placements, *rest)

    def see_autograd_graph(self, outputs: Sequence[Any]) -> None:
        """A model may cast by hand, which no autocast and no parameter shows."""
        self._low_precision = self._low_precision or any(map(is_narrow, training.dtypes_in_backward(outputs)))

    def read(self) -> Features:
        if dist.is_available() and dist.is_initialized():
            self._read_groups()
        models = self.parameters.trained_models
        wrappers = {(distributed.data_parallelism_in(model.root) or "").upper() for model in models}
        wrappers.add("TP" if self._tensor_groups else "")
        wrappers.add("ZeRO" if any(deepspeed.is_partitioned(each.tensor) for each in self.parameters.all) else "")
        dtypes = {parameter.tensor.dtype for parameter in self.parameters.all}
        policies = [policy for model in models for policy in distributed.fsdp_units(model.root).values()]
        dtypes |= {policy.parameters for policy in policies if policy.parameters}
        calls = self.switches.calls
        return Features(
            torch=str(torch.__version__),
            group_backend=self._group_backend,
            gpus=torch.cuda.device_count() if torch.cuda.is_initialized() else 0,
            seed=torch.initial_seed(),
            wrappers=frozenset(wrappers - {""}),
            tensor_groups=self._tensor_groups,
            layouts=tuple(self._layouts.values()),
            ties=frozenset(each.names for each in self.parameters.all if each.is_tied),
            graphs=len(self._graphs) + self._fallbacks.unseen_graphs,
            graph_runs=self._graph_runs,
            compile_backends=frozenset(graph.backend for graph in self._graphs),
            compiled_modules=tuple(m.plain(path) for m in models for path, _ in dynamo.compiled_modules(m.root)),
            compiled_function=self._compiled_function,
            dynamic_shapes=any(graph.symbols for graph in self._graphs),
            compiled_calls_bypassed=calls.compiled,
            fallbacks=tuple(self._fallbacks.found().items()),
            recompile_limits=tuple(self._fallbacks.limits.items()),
            recomputations=calls.checkpointed + sum(graph.checkpointed for graph in self._graphs),
            drew=self.forwards.drew,
            low_precision=self._low_precision or any(map(is_narrow, dtypes)),
            low_precision_reduction=self._low_precision_reduction,
            compresses=not self.context.comm_hooks.isdisjoint(COMPRESSING_HOOKS),
            local_sgd=self._averages_models or not self.context.comm_hooks.isdisjoint(LOCAL_SGD_HOOKS),
            tf32_switched_off=self.switches.tf32_was_on,
            clues=frozenset(self.clues),
        )

    def _read_groups(self) -> None:
        """Note what needs the process group, which the script may have destroyed by the time that it ends."""
        # A group that was made without a backend has one for each kind of device.
        backends = dict(pair.split(":") for pair in str(dist.get_backend_config()).split(","))
        device = next((each.tensor.device.type for each in self.parameters.all), "cpu")
        self._group_backend = backends.get(device, str(dist.get_backend()))
        if self.context.step <= _STEPS_WITH_REDUCTIONS_READ:
            self._low_precision_reduction |= flight_recorder.has_reduced_in_half_precision()
            models = self.parameters.trained_models
            self._tensor_groups = frozenset(group for m in models for group in distributed.tensor_groups(m.root))
        for mesh, (placements, is_input, own_checksum) in self._entries.items():
            for axis, placement in enumerate(placements):
                ranks = tuple(dist.get_process_group_ranks(mesh.get_group(axis)))
                layout = DeclaredInput(
                    ranks, placement.is_replicate(), is_input and placement.is_shard(0), own_checksum
                )
                if len(ranks) > 1:
                    self._layouts.setdefault(ranks, layout)
