"""Read which collectives this rank is in. This works from a side thread while the main thread is stuck."""

import json
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from rankwise.internals.collectives import group_label
from rankwise.internals.versions import torch_is_at_least


def _entries(backend: str) -> list[dict[str, Any]]:
    """The flight recorders' entries, oldest first. Each library has its own, and a group on GPUs uses Gloo too."""
    bindings: Any = torch._C._distributed_c10d
    dumps = [bindings._dump_fr_trace_json()]
    if backend == "nccl":
        dumps.append(bindings._dump_nccl_trace_json())
        if torch_is_at_least("2.16"):
            dumps += [bindings._dump_fr_trace_json(backend=name) for name in ("nccl2", "nccl-lazy")]
    entries = (entry for dump in dumps for entry in json.loads(dump).get("entries", []))
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _operation(entry: dict[str, Any]) -> str:
    operation: str = entry["profiling_name"].partition(":")[2].lstrip("_")
    return operation


def _name(entry: dict[str, Any]) -> str:
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    details = [f"#{number} on {group_label(*entry['process_group'])}", *map(str, entry["input_sizes"])]
    return f"{_operation(entry)} ({', '.join(details)})"


def _members(names: set[str]) -> frozenset[int]:
    groups = [group for group, name in list(c10d._world.pg_names.items()) if name in names]
    return frozenset(rank for group in groups for rank in c10d._world.pg_group_ranks.get(group, ()))


def _is_done(entry: dict[str, Any], is_newest: bool) -> bool:
    # While a call waits for NCCL to connect, its CUDA event is not yet recorded, and such an event reads as completed.
    return bool(entry["retired"]) or (entry["state"] == "completed" and not is_newest)


def read_comm_state(backend: str) -> tuple[tuple[str, ...], str | None, frozenset[int]]:
    """The collectives that are still open, the last that completed, and the ranks in the open ones."""
    entries = _entries(backend)
    done = [entry for entry in entries if _is_done(entry, is_newest=entry is entries[-1])]
    pending = [entry for entry in entries if not _is_done(entry, is_newest=entry is entries[-1])]
    awaited = _members({entry["process_group"][0] for entry in pending})
    return tuple(map(_name, pending)), _name(done[-1]) if done else None, awaited


def has_reduced_in_half_precision() -> bool:
    """Whether any recent all-reduce or reduce-scatter was of float16 or bfloat16."""
    entries = _entries("nccl" if "nccl" in str(c10d.get_backend_config()) else "gloo")
    reductions = (entry for entry in entries if "reduce" in _operation(entry))
    return any(dtype in ("Half", "BFloat16") for entry in reductions for dtype in entry["input_dtypes"])


def recorded_collectives(backend: str) -> list[tuple[str, str]]:
    """The operation and the group of every collective that this rank has issued, in order."""
    return [(entry["profiling_name"], entry["process_group"][1]) for entry in _entries(backend)]
