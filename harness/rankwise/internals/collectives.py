"""Log all that this process sends, at c10d's operators, in which functional collectives, DDP and FSDP all end.

The flight recorder knows no reduce operation, thread or message of Gloo's, and forgets its oldest entries.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise.internals.patching import never_compile
from rankwise.records.comm_log import ANY_RANK, Collective, CommLog, Group, PeerMessage

# Each operator's name for users, and the argument whose tensors are as large on every rank.
_COLLECTIVES = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "allgather_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "barrier": ("barrier", None),
}
_MESSAGES = ("send", "recv_", "recv_any_source_")
# As the flight recorder has them, and so stored signatures.
_DTYPE_NAMES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}
# It gets an operation's name, its group, and the tensors on each of its sides.
Watcher = Callable[[str, dist.ProcessGroup, Sequence[Sequence[torch.Tensor]]], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def noting_traced_lines(note: Callable[[str, Iterable[tuple[str, int]]], None]) -> Iterator[None]:
    """Report each collective that is traced into a graph meanwhile, with the user's stack, innermost first."""
    create = torch.fx.proxy.TracerBase.create_node
    operations = {op for op, _ in _COLLECTIVES.values()} - {"reduce", "gather", "scatter"}

    def create_node(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create(*args, **kwargs)
        if "c10d" in getattr(node.target, "namespace", ""):
            frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
            for op in (op for op in operations if op in str(node.target)):
                note(op, [(file, int(number)) for file, number in reversed(frames)])
        return node

    with mock.patch.object(torch.fx.proxy.TracerBase, "create_node", create_node):
        yield


def group_label(name: str, description: str) -> str:
    return {"default_pg": "the default group", "undefined": f"group {name}"}.get(description, description)


class CollectiveLogger:
    """A process has one, from `logger()`. It knows the groups that are made from then on."""

    def __init__(self) -> None:
        self.log = CommLog()
        # How many collectives the compiler itself has issued.
        self.while_compiling = 0
        self._watcher: Watcher | None = None
        self._groups: dict[str, Group] = {}
        self._asked_for_gloo: set[Group] = set()
        # A million equal entries then cost only their places in a list.
        self._known: dict[Any, Any] = {}
        self._watch_groups()
        self._library = torch.library.Library("c10d", "IMPL")
        for name in (*_COLLECTIVES, *_MESSAGES):
            operator = getattr(torch.ops.c10d, name).default
            parameters = [argument.name for argument in operator._schema.arguments]
            # No collective has a kernel for this key, and every call passes it just before the device's kernel.
            kernel = functools.partial(self._issue, name, operator, parameters)
            self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
        never_compile(self._issue)

    def snapshot(self) -> CommLog:
        """The collectives so far. Any thread may ask."""
        return CommLog(dict(self.log.groups), self.log.collectives[:], self.log.messages[:])

    @contextlib.contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        """Meanwhile, issue all that carries the model's data within the context that `watcher` gives."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def _watched(
        self, name: str, given: dict[str, Any], args: tuple[Any, ...]
    ) -> contextlib.AbstractContextManager[None]:
        if not self._watcher or name == "barrier" or torch._guards.TracingContext.try_get():
            return contextlib.nullcontext()
        op = _COLLECTIVES[name][0] if name in _COLLECTIVES else name.partition("_")[0]
        return self._watcher(
            op, dist.ProcessGroup.unbox(given["process_group"]), [_tensors([each]) for each in args[:2]]
        )

    def _watch_groups(self) -> None:
        module: Any = c10d
        register, make = module._register_process_group, module._new_group_with_tag

        def registering(name: str, made: Any) -> None:
            register(name, made)
            generation = self._groups[name].generation + 1 if name in self._groups else 0
            self._groups[name] = Group(name, generation, group_label(name, made.group_desc), made.size())
            self.log.groups[self._groups[name]] = made.rank()

        def making(ranks: Any = None, timeout: Any = None, backend: Any = None, *rest: Any, **options: Any) -> Any:
            made = make(ranks, timeout, backend, *rest, **options)
            if str(backend).lower() in ("gloo", "cpu:gloo") and isinstance(made, dist.ProcessGroup):
                self._asked_for_gloo.add(self._groups[made.group_name])
            return made

        module._register_process_group, module._new_group_with_tag = registering, making

    def _issue(self, name: str, operator: Any, parameters: list[str], keys: Any, *args: Any) -> Any:
        below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        if keys.has(torch._C.DispatchKey.Meta):
            return operator.redispatch(below, *args)
        entries: list[Any] = self.log.messages if name in _MESSAGES else self.log.collectives
        # Before the call, in which NCCL may wait for ever.
        given = dict(zip(parameters, args, strict=False))
        if entry := self._entry(name, given, args):
            entries.append(self._known.setdefault(entry, entry))
        try:
            with self._watched(name, given, args):
                return operator.redispatch(below, *args)
        except Exception:
            if entry and entries[-1] == entry:  # It was refused, and so not issued.
                entries.pop()
            raise

    def _entry(self, name: str, given: dict[str, Any], args: tuple[Any, ...]) -> Collective | PeerMessage | None:
        process_group = dist.ProcessGroup.unbox(given["process_group"])
        try:
            group = self._groups.get(process_group.group_name)
            backend = process_group._get_backend(_tensors(args[:2])[0].device).name()
        except (RuntimeError, IndexError):  # A group that c10d did not make, or a call that the kernel will refuse.
            return None
        if name in _MESSAGES:
            peer = given.get("dst", given.get("src", ANY_RANK))
            return group and PeerMessage(group, name == "send", peer, given["tag"], _amount(_tensors(args[:1])))
        words = _words(name, given, args)
        self.while_compiling += torch._guards.TracingContext.try_get() is not None
        if group is None:
            return None
        is_ordered = _is_in_the_foreground() and group not in self._asked_for_gloo
        if not name.startswith("alltoall"):
            return Collective(group, backend, words, is_ordered)
        sent = _pieces(args[1], given.get("input_split_sizes"), group.size)
        expected = _pieces(args[0], given.get("output_split_sizes"), group.size)
        return Collective(group, backend, words, is_ordered, sent, expected)


@functools.cache
def logger() -> CollectiveLogger:
    return CollectiveLogger()


def _words(name: str, given: dict[str, Any], args: tuple[Any, ...]) -> str:
    words, alike = _COLLECTIVES[name]
    if "reduce_op" in given and (reduction := _reduction(given["reduce_op"])) != "SUM":
        words += f" ({reduction})"
    if root := given.get("root_rank"):
        words += f" (root {root})"
    return words if alike is None else f"{words} of {_amount(_tensors([args[alike]]))}"


def _reduction(boxed: Any) -> str:
    name: str = dist.ReduceOp.RedOpType(boxed.op()).name
    return name


def _is_in_the_foreground() -> bool:
    """On a GPU, backward runs in a thread of autograd's, while the main one waits."""
    thread = threading.current_thread()
    is_autograds = isinstance(thread, vars(threading)["_DummyThread"]) and torch._C._current_graph_task_id() >= 0
    return is_autograds or thread is threading.main_thread()


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    nested = (_tensors(value) if isinstance(value, list) else [value] for value in values)
    return [each for own in nested for each in own if isinstance(each, torch.Tensor)]


def _amount(tensors: list[torch.Tensor], elements: int | None = None) -> str:
    elements = sum(tensor.numel() for tensor in tensors) if elements is None else elements
    return f"{elements} × {_DTYPE_NAMES.get(tensors[0].dtype, tensors[0].dtype)}" if elements else "nothing"


def _pieces(data: torch.Tensor | list[torch.Tensor], splits: list[int] | None, size: int) -> tuple[str, ...]:
    """An all-to-all's part for each member."""
    if isinstance(data, list):
        return tuple(_amount([each]) for each in data)
    counts = [rows * data.shape[1:].numel() for rows in splits] if splits else [data.numel() // size] * size
    return tuple(_amount([data], count) for count in counts)
