"""Read what this rank has sent through c10d. This works from a side thread while the main thread is stuck."""

import functools
import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from rankwise.internals.versions import torch_is_at_least
from rankwise.records.comm_log import ANY_RANK, CommLog, GroupCommLog

# In these, every rank gives the same amount of data.
_SYMMETRIC = ("all_reduce", "broadcast", "reduce")
# Each group that this rank has been in, by name: when it was made, and the messages that went through it.
_groups: dict[str, list[tuple[int, GroupCommLog]]] = {}


def watch_groups() -> None:
    """From now on, log each new group and count its point-to-point messages. The flight recorder has neither."""
    module: Any = c10d
    register = module._register_process_group

    def wrapper(name: str, group: Any) -> None:
        register(name, group)
        group_log = GroupCommLog(_label(name, group.group_desc), group.size(), group.rank())
        _groups.setdefault(name, []).append((time.time_ns(), group_log))

    module._register_process_group = wrapper
    _count("send", lambda group_log, tensors, peer, *_: group_log.sent.update([peer]))
    _count("recv", lambda group_log, tensors, peer, *_: group_log.received.update([peer]))
    _count("recv_anysource", lambda group_log, *_: group_log.received.update([ANY_RANK]))


def _count(method: str, note: Callable[..., None]) -> None:
    original = getattr(c10d.ProcessGroup, method)

    @functools.wraps(original)
    def counting(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        if made := _groups.get(group.group_name):
            note(made[-1][1], *args, *kwargs.values())
        return work

    setattr(c10d.ProcessGroup, method, counting)


def _entries(backend: str) -> list[dict[str, Any]]:
    """The flight recorders' entries, oldest first. Each library has its own, and a group on GPUs uses Gloo too."""
    bindings: Any = torch._C._distributed_c10d
    dumps = [bindings._dump_fr_trace_json()]
    if backend == "nccl":
        dumps.append(bindings._dump_nccl_trace_json())
        if torch_is_at_least("2.16"):
            dumps += [bindings._dump_fr_trace_json(backend=name) for name in ("nccl2", "nccl-lazy")]
    recorders = [json.loads(dump).get("entries", []) for dump in dumps]
    for entries in recorders:
        for entry in entries:
            entry["overflowed"] = entry["record_id"] >= len(entries)
    return sorted((entry for entries in recorders for entry in entries), key=lambda entry: entry["time_created_ns"])


def _label(name: str, description: str) -> str:
    return {"default_pg": "the default group", "undefined": f"group {name}"}.get(description, description)


def _operation(entry: dict[str, Any]) -> str:
    operation: str = entry["profiling_name"].partition(":")[2].lstrip("_")
    return operation


def _name(entry: dict[str, Any]) -> str:
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    details = [f"#{number} on {_label(*entry['process_group'])}", *map(str, entry["input_sizes"])]
    return f"{_operation(entry)} ({', '.join(details)})"


def _comparable_form(entry: dict[str, Any]) -> str:
    """A collective in words that are the same on every rank that issues it rightly."""
    operation = _operation(entry)
    if operation not in _SYMMETRIC or not entry["input_sizes"]:
        return operation
    return f"{operation} of {sum(map(math.prod, entry['input_sizes']))} × {entry['input_dtypes'][0]}"


def _comm_log(entries: list[dict[str, Any]]) -> CommLog:
    groups = {
        (name, index): replace(group_log, collectives={}, times={})
        for name, made in list(_groups.items())
        for index, (_, group_log) in enumerate(made)
    }
    for entry in entries:
        name = entry["process_group"][0]
        index = sum(at <= entry["time_created_ns"] for at, _ in _groups.get(name, ())) - 1
        if (name, index) in groups and not entry["is_p2p"]:
            key = entry["profiling_name"].partition(":")[0], entry["collective_seq_id"]
            groups[name, index].collectives[key] = _comparable_form(entry)
            groups[name, index].times[key] = entry["time_created_ns"]
    return CommLog(groups, overflowed=any(entry["overflowed"] for entry in entries))


def _members(names: set[str]) -> frozenset[int]:
    groups = [group for group, name in list(c10d._world.pg_names.items()) if name in names]
    return frozenset(rank for group in groups for rank in c10d._world.pg_group_ranks.get(group, ()))


def _is_done(entry: dict[str, Any], is_newest: bool) -> bool:
    # While a call waits for NCCL to connect, its CUDA event is not yet recorded, and such an event reads as completed.
    return bool(entry["retired"]) or (entry["state"] == "completed" and not is_newest)


def read_comm_state(backend: str) -> tuple[tuple[str, ...], str | None, frozenset[int], CommLog]:
    """The collectives that are still open, the last that completed, the ranks in the open ones, and the log."""
    entries = _entries(backend)
    done = [entry for entry in entries if _is_done(entry, is_newest=entry is entries[-1])]
    pending = [entry for entry in entries if not _is_done(entry, is_newest=entry is entries[-1])]
    awaited = _members({entry["process_group"][0] for entry in pending})
    return tuple(map(_name, pending)), _name(done[-1]) if done else None, awaited, _comm_log(entries)


def has_reduced_in_half_precision() -> bool:
    """Whether any recent all-reduce or reduce-scatter was of float16 or bfloat16."""
    entries = _entries("nccl" if "nccl" in str(c10d.get_backend_config()) else "gloo")
    reductions = (entry for entry in entries if "reduce" in _operation(entry))
    return any(dtype in ("Half", "BFloat16") for entry in reductions for dtype in entry["input_dtypes"])


def recorded_collectives(backend: str) -> list[tuple[str, str]]:
    """The operation and the group of every collective that this rank has issued, in order."""
    return [(entry["profiling_name"], entry["process_group"][1]) for entry in _entries(backend)]
