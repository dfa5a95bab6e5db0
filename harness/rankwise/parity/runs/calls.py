"""The calls that a rank makes, and the direction along which their outputs are differentiated."""

import io
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy
import torch
import torch.distributed as dist

from rankwise.internals.trees import copy_with, tensors, zip_leaves
from rankwise.judge.checksum import checksum
from rankwise.judge.nudge import nudged
from rankwise.judge.shard import Key, Value
from rankwise.parity.case import Call, Case
from rankwise.parity.iterations import Iteration
from rankwise.parity.world import World
from rankwise.records.errors import UsageError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Calls:
    """One rank's calls, and how it makes a scalar of their outputs."""

    calls: list[Call]
    data_rank: int
    # If the reference joins the batches, all ranks' outputs are differentiated along the same direction.
    shares_direction: bool
    # By call: what this rank multiplies its objective by before backward. Empty means 1 for all.
    loss_weights: tuple[float, ...] = field(default=(), kw_only=True)

    def weighted(self, objective: torch.Tensor, iteration: Iteration) -> torch.Tensor:
        weight = self.loss_weights[iteration.call] if self.loss_weights else 1
        return objective if weight == 1 else objective * weight

    def at(self, iteration: Iteration) -> Call:
        """The iteration's call, nudged in a round of confirmation."""
        call = self.calls[iteration.call]
        return (
            copy_with(call, lambda tensor: nudged(tensor, iteration.round, iteration.low_precision))
            if iteration.round
            else call
        )

    def projection(self, outputs: Mapping[Key, Value], iteration: Iteration) -> torch.Tensor:
        """The outputs' dot product with a random direction. A plain sum would hide any fault behind a softmax."""
        terms = []
        for key, output in outputs.items():
            if isinstance(output, torch.Tensor) and output.requires_grad:
                parts = [output.real, output.imag] if output.is_complex() else [output]
                for number, part in enumerate(parts):
                    direction = self._direction(key, number, tuple(part.shape), iteration)
                    terms.append((part * direction.to(part.dtype).to(part.device)).sum())
        return sum(terms[1:], terms[0]) if terms else torch.zeros(())

    def _direction(self, key: Key, part: int, shape: Shape, iteration: Iteration) -> torch.Tensor:
        seed = iteration.cotangent_seed(0 if self.shares_direction else self.data_rank)
        # Not torch's generator: these draws are not the model's.
        generator = numpy.random.default_rng([seed, zlib.crc32(key.name.encode()), part])
        # Sixty-fourths are exact in every dtype, so that all versions get the very same direction. None is zero.
        steps = generator.integers(-128, 128, shape, dtype=numpy.int16)
        return torch.from_numpy(numpy.asarray(steps + (steps >= 0), dtype=numpy.float32)) / 64


@dataclass(frozen=True)
class JoinedCalls(Calls):
    """Calls that hold all ranks' batches in one. Their outputs' direction is the mean of the ranks' own."""

    # The shape of an output on each data rank.
    shapes: Callable[[Iteration, Key], list[Shape]]

    def _direction(self, key: Key, part: int, shape: Shape, iteration: Iteration) -> torch.Tensor:
        shapes = self.shapes(iteration, key)
        directions = [Calls._direction(self, key, part, own, iteration) for own in shapes]
        if shapes and all(own == shape for own in shapes):
            return directions[0]
        differ_only_in_rows = bool(shapes) and all(own and own[1:] == shape[1:] for own in shapes)
        if not differ_only_in_rows or sum(own[0] for own in shapes) != shape[0]:
            raise UsageError(f"cannot join the batches: {key} has no batch in dimension 0; give the case a loss()")
        return torch.cat(directions).double() / len(shapes)


class SimulatedCalls(Calls):
    """Calls whose outputs' direction takes no memory."""

    def _direction(self, key: Key, part: int, shape: Shape, iteration: Iteration) -> torch.Tensor:
        return torch.ones(shape)


def _packed(calls: list[Call]) -> bytes:
    """The calls as bytes. Unlike a plain pickle, this keeps views of one storage together."""
    buffer = io.BytesIO()
    torch.save(calls, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def _unpacked(data: bytes) -> list[Call]:
    calls: list[Call] = torch.load(io.BytesIO(data), weights_only=False)
    return calls


def own_calls(case: Case, world: World) -> list[Call]:
    """This rank's calls. Ranks that share a batch all take its owner's. A collective."""
    calls = [copy_with(call, torch.Tensor.cpu) for call in case.new_calls(world.data_rank)]
    if world.sharing_groups:
        box = [_packed(calls) if world.owns_batch else b""]
        for group in world.sharing_groups:
            dist.broadcast_object_list(box, group=group, group_src=0)
        calls = calls if world.owns_batch else _unpacked(box[0])
    if len(counts := set(world.all_gather(len(calls)))) > 1:
        raise UsageError(f"inputs() must give every dp rank the same number of calls, not {sorted(counts)}")
    return calls


def loss_weights(calls: list[Call], world: World, is_joined: bool) -> tuple[float, ...]:
    """This rank's weight for each call's loss, or none if no call needs one. A collective.

    Ranks with the same batch have the same gradient, which would hide a missing reduction. Weights tell them apart.
    Their mean is 1, so one process on the joined batches, if all are equal, needs none.
    """
    ranks = world.layout.data_ranks
    checksums = world.all_gather([tuple(checksum(tensor.to_dense()) for _, tensor in tensors(call)) for call in calls])
    batches = [len(set(of_call)) for of_call in zip(*checksums, strict=True)]
    repeats = [count < ranks and (count == 1 or not is_joined) for count in batches]
    if not any(repeats):
        return ()
    return tuple(loss_weight(world.data_rank, ranks) if is_repeated else 1 for is_repeated in repeats)


def loss_weight(data_rank: int, data_ranks: int) -> float:
    """A rank's weight: from 0.5 to 1.5, in steps that are exact in every dtype."""
    return 1 + round(64 * (data_rank / (data_ranks - 1) - 0.5)) / 64


def joined_calls(calls: list[Call], world: World) -> list[Call]:
    """On rank 0, every data rank's calls joined along dimension 0. A collective."""
    batches = [_unpacked(data) for data in world.gather(_packed(calls) if world.owns_batch else b"") if data]
    joined = []
    reason = None
    for number, call in enumerate(zip(*batches, strict=True), 1):
        try:
            joined.append(_join([dict(each) if isinstance(each, Mapping) else each for each in call]))
        except ValueError as error:
            reason = reason or f"cannot join the ranks' inputs of call {number} along dimension 0: {error}"
    if reason := world.broadcast(reason):
        raise UsageError(reason)
    return joined


def _join(calls: list[Call]) -> Call:
    """One call from all ranks' calls. It raises ValueError if they do not fit together."""
    columns = zip(*([tensor for _, tensor in tensors(call)] for call in calls), strict=False)
    batch_sizes = {len(parts[0]) for parts in columns if parts[0].ndim and not _all_equal(list(parts))}

    def join(path: str, parts: list[Any]) -> Any:
        first = parts[0]
        name = f"input{path}"
        is_batch = isinstance(first, torch.Tensor) and first.ndim > 0
        # A value that all ranks share and that is no batch, such as a causal mask, is passed on unchanged.
        if _all_equal(parts) and not (is_batch and (len(first) in batch_sizes or not batch_sizes)):
            return first
        if not is_batch:
            raise ValueError(f"{name} is no batch of tensors, and differs between the ranks")
        if len({(getattr(part, "shape", ())[1:], getattr(part, "dtype", None)) for part in parts}) > 1:
            shapes = ", ".join(str(tuple(getattr(part, "shape", ()))) for part in parts)
            raise ValueError(f"{name} has the shapes {shapes}; pad them to one size")
        return torch.cat(parts).detach().requires_grad_(first.requires_grad)

    return zip_leaves(join, calls)


def _all_equal(parts: list[Any]) -> bool:
    if all(isinstance(part, torch.Tensor) for part in parts):
        return all(torch.equal(parts[0], part) for part in parts)
    return not any(True for _ in tensors(parts)) and len({cloudpickle.dumps(part) for part in parts}) == 1
