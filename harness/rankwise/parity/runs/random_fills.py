"""Spare a large model's `build()` the slow part: drawing numbers that a rank of this machine has drawn before."""

import hashlib
from typing import Any

import torch

from rankwise.internals.modes import TorchDispatchMode
from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.parity.storage.scratch import mapped, writing
from rankwise.parity.storage.spill import TensorSpill
from rankwise.system.atomic import write_atomically

_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class CachedRandomFills(TorchDispatchMode):
    """Caches the results of `uniform_` and `normal_` on disk, by their arguments and the generator's state."""

    supports_higher_order_operators = True

    def __init__(self, spill: TensorSpill) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spill = spill

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FILLS or not self.spill.folder or not self.spill.accepts(args[0].detach()):
            return func(*args, **kwargs)
        tensor = args[0].detach()
        generator = kwargs.get("generator") or torch.default_generator
        request = repr((str(func), tensor.shape, tensor.dtype, args[1:])).encode() + raw_bytes(generator.get_state())
        # It holds the name of the spilled values, and the generator's state after the fill.
        entry = self.spill.folder / f"fill-{hashlib.sha256(request).hexdigest()}"
        if entry.exists():
            name, _, state = entry.read_bytes().partition(b"\n")
            tensor.copy_(mapped(self.spill.folder / name.decode(), tuple(tensor.shape), tensor.dtype))
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            return args[0]
        func(*args, **kwargs)
        self.spill.share(tensor)
        with writing():
            write_atomically(entry, checksum(tensor).encode() + b"\n" + raw_bytes(generator.get_state()))
        return args[0]
