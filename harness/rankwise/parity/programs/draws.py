"""Spare a large model's `build()` the slow part: drawing numbers that a rank of this machine has drawn before."""

import hashlib
import os
from typing import Any

import torch

from rankwise.internals.modes import TorchDispatchMode
from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.parity.scratch import Shelf, mapped, writing

_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class RememberedDraws(TorchDispatchMode):
    """A fill depends only on its arguments and on the generator's state, so a rank with another seed gets its own."""

    supports_higher_order_operators = True

    def __init__(self, shelf: Shelf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shelf = shelf

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FILLS or not self.shelf.folder or not self.shelf.takes(tensor := args[0].detach()):
            return func(*args, **(kwargs or {}))
        generator = (kwargs or {}).get("generator") or torch.default_generator
        question = repr((str(func), tensor.shape, tensor.dtype, args[1:])).encode() + raw_bytes(generator.get_state())
        note = self.shelf.folder / f"draw-{hashlib.sha256(question).hexdigest()}"
        if note.exists():
            name, _, state = note.read_bytes().partition(b"\n")
            tensor.copy_(mapped(self.shelf.folder / name.decode(), tuple(tensor.shape), tensor.dtype))
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            return args[0]
        func(*args, **(kwargs or {}))
        self.shelf.keep(tensor)
        with writing():
            draft = note.with_suffix(f".{os.getpid()}")
            draft.write_bytes(checksum(tensor).encode() + b"\n" + raw_bytes(generator.get_state()))
            draft.replace(note)
        return args[0]
