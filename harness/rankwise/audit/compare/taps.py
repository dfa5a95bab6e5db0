"""Compare what the modules got and gave in two runs."""

import torch
from torch.nn.functional import normalize

from rankwise.audit.limits import UNMATCHED_VECTORS
from rankwise.audit.trace.events import Port, Tap, TappedModules
from rankwise.audit.trace.trace import Trace, grouped
from rankwise.records.verdict import Location

# So many of a tap's longest vectors are looked for in the other run.
_QUERIES = 256
_INT64 = 1 << 64

_TapKey = tuple[str, Port, str]


class TapComparison:
    """A tensor counts as a set of vectors, so rows, micro-batches and sequences may be split in any way."""

    def __init__(self, subject: Trace, reference: Trace, tolerance: float) -> None:
        self.tolerance = tolerance
        sliced = {join.name.rpartition(".")[0] for join in reference.spec.alignment.joins}
        self._own = {number: rank.last(TappedModules) or TappedModules() for number, rank in subject.ranks.items()}
        self._theirs = [rank.last(TappedModules) or TappedModules() for rank in reference.ranks.values()]
        self.sources = {name: line for taps in self._own.values() for name, line in taps.sources.items()}
        self._expected = grouped(((tap.module, tap.port, tap.path), tap) for taps in self._theirs for tap in taps.taps)
        # A tap that is narrower here is sharded along its vectors, and cannot be compared.
        self._actual: dict[_TapKey, dict[int, Tap]] = {}
        for rank, taps in self._own.items():
            for tap in taps.taps:
                key = tap.module, tap.port, tap.path
                # A slice by hand may give a partial sum, in forward or in backward.
                if key in self._expected and tap.module not in sliced and self._expected[key][0].width == tap.width:
                    self._actual.setdefault(key, {})[rank] = tap
        self._gradients = [key for key in self._expected if key[1] is Port.OUTPUT_GRAD and key in self._actual]
        self.has_gradients = bool(self._gradients)
        self._scale = self._gradient_scale() if self._gradients else 1.0

    @property
    def labels_differ(self) -> bool:
        own = {sum(taps.labels) for taps in self._own.values() if taps.labels}
        theirs = {sum(taps.labels) for taps in self._theirs if taps.labels}
        return bool(own and theirs) and (sum(own) - sum(theirs)) % _INT64 != 0

    @property
    def differs_from_the_start(self) -> bool:
        """Whether already the first tensor that was tapped differs."""
        return bool(self._expected) and bool(self._differing_ranks(next(iter(self._expected)), 1.0))

    def first_wrong_module(self) -> tuple[Location, list[int]] | None:
        """The first whose output differs though its inputs agree, or else the first to pass on a wrong gradient."""
        found = self._first(Port.INPUT, Port.OUTPUT, "output")
        if found or self.ranks_with_other_loss():
            return found
        return self._first(Port.OUTPUT_GRAD, Port.INPUT_GRAD, "backward")

    def ranks_with_other_loss(self) -> list[int]:
        """The ranks on which the gradient that the loss gives the model is not just the reference's, scaled."""
        return self._differing_ranks(self._gradients[0], self._scale) if self._gradients else []

    def _first(self, before: Port, after: Port, what: str) -> tuple[Location, list[int]] | None:
        scale = self._scale if after is Port.INPUT_GRAD else 1.0
        for key in self._expected:
            module, port, _ = key
            if port is after and (ranks := self._differing_ranks(key, scale) or self._ranks_without(key, before)):
                inputs = [each for each in self._expected if each[:2] == (module, before)]
                if not any(self._differing_ranks(each, scale) for each in inputs):
                    return Location(module, what, self.sources.get(module)), ranks
        return None

    def _ranks_without(self, key: _TapKey, before: Port) -> list[int]:
        """The ranks on which a gradient reaches the module, and none leaves it."""
        module, port, _ = key
        taps = {rank: {tap.port for tap in own.taps if tap.module == module} for rank, own in self._own.items()}
        is_gradient = port is Port.INPUT_GRAD
        return [rank for rank, ports in taps.items() if is_gradient and before in ports and port not in ports]

    def _gradient_scale(self) -> float:
        """A rank's loss is a mean over its own rows, so all its gradients are rightly scaled by one factor."""
        key = self._gradients[0]
        expected = torch.cat([tap.vectors.load() for tap in self._expected[key]])
        actual = torch.cat([tap.vectors.load() for tap in self._actual[key].values()])
        longest = expected[expected.norm(dim=1).topk(min(len(expected), _QUERIES)).indices]
        parallel = actual[(normalize(longest) @ normalize(actual).T).argmax(1)]
        # Where vectors have one element, all are parallel.
        ratios = [
            (parallel.norm(dim=1) / longest.norm(dim=1)).nanmedian(),
            actual.norm(dim=1).max() / longest[0].norm(),
        ]
        candidates = [float(ratio) for ratio in ratios if 0 < ratio < torch.inf] or [1.0]
        return min(candidates, key=lambda scale: len(self._differing_ranks(key, scale)))

    def _differing_ranks(self, key: _TapKey, scale: float) -> list[int]:
        if key not in self._actual:
            return []
        expected = torch.cat([tap.vectors.load() for tap in self._expected[key]])
        actual = {rank: tap.vectors.load() / scale for rank, tap in self._actual[key].items()}
        ranks = [rank for rank, vectors in actual.items() if not self._are_among(vectors, expected)]
        # More padding gives one side more vectors, and is no difference.
        return [] if ranks and self._are_among(expected, torch.cat(list(actual.values()))) else ranks

    def _are_among(self, vectors: torch.Tensor, others: torch.Tensor) -> bool:
        lengths, positions = vectors.norm(dim=1).topk(min(len(vectors), _QUERIES))
        if not lengths.any():  # Any gradient has some zero vectors, at the positions that the loss leaves out.
            return not others.any()
        distances = torch.cdist(vectors[positions], others, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
        allowed = self.tolerance * lengths.clamp(min=float(lengths.mean()))
        return float((distances > allowed).float().mean()) < UNMATCHED_VECTORS
