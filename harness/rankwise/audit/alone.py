"""What can be judged of one run by itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from rankwise.audit.recording import Recording
from rankwise.audit.rows import count_unmatched
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.rule import Precision
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.patterns import Pattern


@dataclass(frozen=True)
class Fault:
    step: int
    message: str
    findings: tuple[Finding, ...]
    patterns: tuple[Pattern, ...] = ()


class SelfCheck:
    def __init__(self, run: Recording, precision: Precision, ignores: Callable[[Key], bool]) -> None:
        self.run, self.precision, self.ignores = run, precision, ignores
        self.tensors = 0
        # Plain tensors that differ between ranks in weights and gradients alike, as experts by hand do.
        self.each_ranks_own: set[str] = set()

    def faults(self) -> Iterator[Fault]:
        for step in range(1, self.run.last_step + 1):
            for check in (self._unheld, self._not_finite, self._other_data, self._unequal_replicas):
                if fault := check(step):
                    yield fault
        if fault := self._unmoved():
            yield fault

    def _pieces(self, step: int, rank: int, kind: str) -> list[Shard]:
        return [piece for piece in self.run.at(step, rank).of_kind(kind) if not self.ignores(piece.key)]

    def _unheld(self, step: int) -> Fault | None:
        records = {rank: self.run.at(step, rank) for rank in self.run.ranks}
        # An optimizer that is sharded by hand holds each parameter on some rank.
        held = {name for record in records.values() for name in record.rates}
        ranks: dict[Key, list[int]] = {}
        for rank, record in records.items():
            for key in (Key(TensorKind.WEIGHT, name) for name in sorted(record.unheld - held)):
                if not self.ignores(key):
                    ranks.setdefault(key, []).append(rank)
        message = "parameters get gradients, but no optimizer holds them"
        if self.run.strays:
            message += ": was the optimizer made before they were sharded or replaced?"
        return _fault(step, message, ranks, Reason.NO_OPTIMIZER)

    def _not_finite(self, step: int) -> Fault | None:
        ranks: dict[Key, list[int]] = {}
        for rank in self.run.ranks:
            for piece in (*self._pieces(step, rank, "grad"), *self._pieces(step, rank, "weight")):
                self.tensors += piece.values is not None
                if isinstance(piece.values, torch.Tensor) and not piece.values.isfinite().all():
                    ranks.setdefault(piece.key, []).append(rank)
        return _fault(step, "training has left the finite numbers", ranks, Reason.NONFINITE)

    def _other_data(self, step: int) -> Fault | None:
        for group in {tuple(group) for facts in self.run.in_effect.values() for group in facts["tensor_groups"]}:
            first, *others = (self.run.at(step, rank).rows for rank in group)
            if any(count_unmatched(first, rows) or count_unmatched(rows, first) for rows in others):
                message = "the ranks of one tensor-parallel group got different data: is it split by the global rank?"
                return _fault(step, message, {Key(TensorKind.INPUT, ""): list(group)}, Reason.RANKS_DIFFER)
        return None

    def _differing(self, step: int, kind: str) -> dict[str, Finding]:
        """Each replica against the first."""
        first = self.run.whole(step, kind)
        baseline = Baseline(first, first, None, ("working",))
        by_rank = [
            self._pieces(step, rank, kind) if rank in self.run.ranks else [] for rank in range(self.run.ranks[-1] + 1)
        ]
        # A weight's replicas take the same step, so they stay far closer than two gradients do.
        precision = self.precision if kind == "grad" else None
        comparison = compare([[baseline.stats(piece, precision) for piece in own] for own in by_rank], precision)
        return {finding.name: finding for finding in findings_in(comparison)}

    def _unequal_replicas(self, step: int) -> Fault | None:
        weights, gradients = self._differing(0, "weight") if step == 1 else {}, self._differing(step, "grad")
        if step == 1:
            self.each_ranks_own = self._own_by_design(weights, gradients)
        for found, message in (
            (weights, "replicas start from different weights: is a seed per rank, or a broadcast missing?"),
            (gradients, "replicas step with different gradients: they were never synchronised"),
            (self._differing(step, "weight"), "replicas took different steps from equal gradients"),
        ):
            if wrong := [finding for name, finding in found.items() if name not in self.each_ranks_own]:
                return Fault(step, message, tuple(replace(f, reason=Reason.REPLICAS_DIFFER) for f in wrong))
        return None

    def _own_by_design(self, weights: dict[str, Finding], gradients: dict[str, Finding]) -> set[str]:
        # Beside DTensors on tp, a plain tensor is a replica. So is every tensor where no activation changes ranks.
        if self.run.anywhere("tensor_groups") or not self.run.anywhere("exchanges_activations"):
            return set()
        # An expert's bias may start as zeros everywhere, so its module decides.
        modules = {name.rpartition(".")[0] for name in weights.keys() & gradients.keys()}
        return {name for name in gradients if name.rpartition(".")[0] in modules}

    def _unmoved(self) -> Fault | None:
        last = self.run.last_step
        ranks: dict[Key, list[int]] = {}
        for rank in self.run.ranks:
            start = self.run.at(0, rank).pieces
            for piece in self._pieces(last, rank, "weight"):
                before = start.get((piece.key, piece.box))
                if before and self._should_have_moved(rank, before) and _equal(before, piece):
                    ranks.setdefault(piece.key, []).append(rank)
        return _fault(last, "weights with a gradient and a learning rate have not moved", ranks, Reason.NOT_MOVED)

    def _should_have_moved(self, rank: int, weight: Shard) -> bool:
        """Whether some step was large enough to outlast rounding, for SGD and for Adam alike."""
        if not isinstance(weight.values, torch.Tensor) or not weight.values.numel():
            return False
        rounding = torch.finfo(weight.values.dtype).eps * float(weight.values.abs().max())
        for step in (self.run.at(number, rank) for number in range(1, self.run.last_step + 1)):
            gradient = step.pieces.get((Key(TensorKind.GRAD, weight.key.name), weight.box))
            values = gradient.values if gradient else None
            largest = float(values.abs().max()) if isinstance(values, torch.Tensor) else 0.0
            if step.rates.get(weight.key.name, 0) * min(1.0, largest) > 4 * rounding:
                return True
        return False


def _equal(first: Shard, second: Shard) -> bool:
    return (
        isinstance(first.values, torch.Tensor)
        and isinstance(second.values, torch.Tensor)
        and torch.equal(first.values, second.values)
    )


def _fault(step: int, message: str, ranks: dict[Key, list[int]], reason: Reason) -> Fault | None:
    findings = tuple(Finding(*key, tuple(sorted(set(own))), reason) for key, own in ranks.items())
    return Fault(step, message, findings) if findings else None
