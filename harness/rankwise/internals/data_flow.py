"""Follow the activations of one step, to learn which parameters may rightly differ between ranks."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Ranks = tuple[int, ...]
_GATHERING = ("allgather", "all_gather")
_ALL_TO_ALL = ("alltoall", "all_to_all")
# So few numbers are a loss, a norm or a count of tokens.
_MAX_STATISTICS = 4
_NO_EXCHANGE = ("wait_tensor", "barrier", "_wrap_tensor_autograd")


@dataclass(frozen=True)
class DataFlow:
    """Which parameters compute on activations that the ranks exchange on the way to the loss."""

    # Those whose results are exchanged, and those among them whose inputs came from other ranks.
    exchanged: frozenset[str] = frozenset()
    experts: frozenset[str] = frozenset()
    groups: frozenset[Ranks] = frozenset()


@dataclass(frozen=True)
class _Activation:
    """A tensor that depends on the model's inputs. The integers are sets, with a bit for each parameter or group."""

    # The parameters that it has met since the last exchange, and those before that.
    met: int = 0
    exchanged: int = 0
    # Whether all of it came from other ranks, to be computed on here and sent back.
    is_received: bool = False


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _plain_tensors(value: Any) -> list[torch.Tensor]:
    leaves = _pytree.tree_leaves(value)
    return [
        leaf for leaf in leaves if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
    ]


class FlowProbe(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, parameters: Mapping[tuple[str, ...], torch.Tensor]) -> None:
        """`parameters` has each parameter under the tuple of all its names."""
        # Not at the top: whoever only reads a `DataFlow` need not wait for DTensor's import.
        from torch.distributed.tensor import DTensor

        from rankwise.internals.distributed import AsyncCollectiveTensor

        self._wrappers = DTensor, AsyncCollectiveTensor
        super().__init__()  # type: ignore[no-untyped-call]
        plain = {names: tensor for names, tensor in parameters.items() if _plain_tensors(tensor)}
        # What each bit stands for.
        self._things: list[tuple[str, ...] | Ranks] = list(plain)
        self._parameter_bits: dict[int, int] = {}
        for number, memory in enumerate(map(_memory, plain.values())):
            self._parameter_bits[memory] = self._parameter_bits.get(memory, 0) | 1 << number
        self._activations: dict[int, _Activation] = {}
        self._met_received = 0
        self._reached_loss = 0

    @contextlib.contextmanager
    def around_forward(self, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
        for tensor in _plain_tensors(list(inputs)):
            self._activations.setdefault(_memory(tensor), _Activation())
        yield

    def see_loss(self, outputs: Sequence[Any]) -> None:
        for tensor in _plain_tensors(outputs):
            self._reached_loss |= self._activations.get(_memory(tensor), _Activation()).exchanged

    def result(self) -> DataFlow:
        def things(bits: int) -> list[Any]:
            return [thing for number, thing in enumerate(self._things) if bits >> number & 1]

        def names(bits: int) -> frozenset[str]:
            return frozenset(name for thing in things(bits) for name in thing if isinstance(name, str))

        groups = frozenset(thing for thing in things(self._reached_loss) if isinstance(thing[0], int))
        return DataFlow(names(self._reached_loss), names(self._reached_loss & self._met_received), groups)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, self._wrappers) for kind in types):
            return NotImplemented  # These run the operator on their plain tensors, which then come here.
        result = func(*args, **(kwargs or {}))
        inputs = _plain_tensors((args, kwargs))
        outputs = _plain_tensors(result)
        name = str(func)
        if "c10d" in name and not any(word in name for word in _NO_EXCHANGE):
            self._exchange(name, args, inputs, outputs)
        else:
            self._compute(inputs, outputs)
        return result

    def _merged(self, inputs: Sequence[torch.Tensor]) -> _Activation | None:
        found = [(tensor, self._activations[key]) for tensor in inputs if (key := _memory(tensor)) in self._activations]
        met = exchanged = 0
        for _, activation in found:
            met |= activation.met
            exchanged |= activation.exchanged
        # Indices and counts only steer.
        floats = [activation for tensor, activation in found if tensor.is_floating_point()]
        is_received = bool(floats) and all(activation.is_received for activation in floats)
        return _Activation(met, exchanged, is_received) if found else None

    def _compute(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        weights = 0
        for tensor in inputs:
            weights |= self._parameter_bits.get(_memory(tensor), 0)
        activation = self._merged(inputs)
        if activation and activation.is_received:
            self._met_received |= weights
        for memory in map(_memory, outputs):
            if activation:
                self._activations[memory] = replace(activation, met=activation.met | weights)
                if memory not in map(_memory, inputs):
                    self._parameter_bits.pop(memory, None)
            else:
                # Such as a weight that is cast. The memory may have been an activation's, which is gone.
                self._activations.pop(memory, None)
                self._parameter_bits[memory] = weights

    def _exchange(self, name: str, args: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        # A weight that FSDP gathers is no activation.
        activation = self._merged([tensor for tensor in inputs if tensor.numel() > _MAX_STATISTICS])
        if activation is None or not (ranks := _ranks_of(args)):
            return
        if ranks not in self._things:
            self._things.append(ranks)
        exchanged = activation.exchanged | activation.met | 1 << self._things.index(ranks)
        if "send" in name:
            self._reached_loss |= exchanged
            return
        is_all_to_all = any(word in name for word in _ALL_TO_ALL)
        is_received = any(word in name for word in _GATHERING) or (is_all_to_all and not activation.is_received)
        # c10d's own operators write into their first argument.
        for tensor in (*outputs, *(_plain_tensors(args[0]) if name.startswith("c10d.") else ())):
            self._activations[_memory(tensor)] = _Activation(0, exchanged, is_received)


def _ranks_of(args: Sequence[Any]) -> Ranks:
    """The group of a collective: c10d's operators get an object, and the functional ones end with its name."""
    c10d: Any = dist.distributed_c10d
    boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    group = c10d.ProcessGroup.unbox(boxed) if boxed is not None else args[-1]
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    return tuple(dist.get_process_group_ranks(group)) if isinstance(group, dist.ProcessGroup) else ()
