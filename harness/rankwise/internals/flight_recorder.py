"""Read c10d's flight recorder. This works from a side thread while the main thread is stuck."""

import json
from typing import Any

import torch


def _entries(backend: str) -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json")
    entries: list[dict[str, Any]] = json.loads(dump()).get("entries", [])
    return entries


def _name(entry: dict[str, Any]) -> str:
    operation = entry["profiling_name"].partition(":")[2].lstrip("_")
    group = entry["process_group"][1]
    sizes = ", ".join(str(size) for size in entry["input_sizes"])
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    return (
        f"{operation} (#{number} on {'the default group' if group == 'default_pg' else group}{sizes and ', '}{sizes})"
    )


def read_activity(backend: str) -> tuple[tuple[str, ...], str | None]:
    """The collectives that this rank has started and not completed, and the last one that it completed."""
    entries = _entries(backend)
    done = [entry for entry in entries if entry["retired"] or entry["state"] == "completed"]
    pending = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    return tuple(map(_name, pending)), _name(done[-1]) if done else None


def recorded_collectives(backend: str) -> list[tuple[str, str]]:
    """The operation and the group of every collective that this rank has issued, in order."""
    return [(entry["profiling_name"], entry["process_group"][1]) for entry in _entries(backend)]
