"""Hold each collective back until the other ranks of its group ask for the same one.

Collectives that do not match abort, hang or give garbage, by chance. Held back, they give the same exception on every
rank, and the groups stay usable. Scripts carry this file's source, so it needs only torch.
"""

import functools
import json
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_leaves

# c10d's operators, which functional collectives and FSDP both end in, and whether all ranks must give as much data.
_COLLECTIVES = {
    "allreduce_": True,
    "allreduce_coalesced_": True,
    "broadcast_": True,
    "allgather_": True,
    "_allgather_base_": True,
    "allgather_into_tensor_coalesced_": True,
    "reduce_scatter_": True,
    "_reduce_scatter_base_": True,
    "reduce_scatter_tensor_coalesced_": True,
    "alltoall_": False,
    "alltoall_base_": False,
    "scatter_": False,
}
_REQUEST_BYTES = 512


class CollectivesDiffer(Exception):
    """The ranks wait for different collectives, so none can go on."""


class Lockstep:
    """A guard on this process's collectives, for as long as it lives. All ranks must make one together."""

    def __init__(self) -> None:
        # Ranks talk over this group, whose collectives are not held back.
        self.side: Any = dist.new_group(backend="gloo")
        # The ranks and the words of each collective since the last `finish`.
        self.issued: list[tuple[list[int], str]] = []
        self._difference: str | None = None
        self._library = torch.library.Library("c10d", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # That it takes the place of a log of collectives.
            for name in _COLLECTIVES:
                # torch has no kernel for this key, and every call passes it just before the device's kernel.
                kernel = functools.partial(self._issue, name)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True, allow_override=True)
        # After a graph break, Dynamo would try to compile the kernel.
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(self._issue.__code__, eval_frame._FrameExecStrategy(skip, skip))

    @property
    def has_stopped(self) -> bool:
        """Whether it has raised in place of a collective since the last `finish`."""
        return self._difference is not None

    def finish(self) -> str | None:
        """Wait until all ranks have come here. Returns how their collectives differed since the last time, if so."""
        self._wait_for_turn([], "none")
        difference = self._difference
        self._difference = None
        self.issued.clear()
        return difference

    def _issue(self, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        if group.group_name != self.side.group_name and not tensors[-1].is_meta:
            words = name.strip("_")
            if _COLLECTIVES[name]:
                words += f" of {tensors[-1].numel()} × {tensors[-1].dtype}"
            self.issued.append((dist.get_process_group_ranks(group), words))
            self._wait_for_turn(*self.issued[-1])
            if self._difference:
                raise CollectivesDiffer(self._difference)
        below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        return getattr(torch.ops.c10d, name).default.redispatch(below, *args, **kwargs)

    def _wait_for_turn(self, peers: list[int], words: str) -> None:
        """In each round all ranks say what they wait for, and those whose whole group agrees go on."""
        while not self._difference:
            requests = self._exchange([peers, words])
            ready = [bool(own[0]) and all(requests[peer] == own for peer in own[0]) for own in requests]
            if ready[dist.get_rank()] or not any(group for group, _ in requests):
                return
            if not any(ready):
                self._difference = "; ".join(f"rank {rank} issues {own[1]}" for rank, own in enumerate(requests))

    def _exchange(self, request: list[Any]) -> list[Any]:
        own = torch.frombuffer(bytearray(json.dumps(request).encode().ljust(_REQUEST_BYTES)), dtype=torch.uint8)
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, own, self.side)
        return [json.loads(bytes(each.tolist())) for each in everyone]
