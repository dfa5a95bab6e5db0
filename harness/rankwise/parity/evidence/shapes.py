"""Decide which calls must reuse a graph, if dynamic shapes work."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import combinations


@dataclass(frozen=True)
class CallShapes:
    """The inputs of the compiled regions in one call: their sizes, and all else that may rightly need a new graph."""

    structure: Hashable
    sizes: tuple[int, ...]
    # The positions in `sizes` that the user has marked as dynamic.
    marked: frozenset[int] = frozenset()


@dataclass
class _SimilarCalls:
    """The calls that differ only in their sizes."""

    seen: list[tuple[int, ...]] = field(default_factory=list)
    # The sizes at which a graph was compiled, and the positions that were dynamic by then.
    graphs: list[tuple[tuple[int, ...], frozenset[int]]] = field(default_factory=list)


class ShapeHistory:
    """The sizes that a compiled model has seen, and those at which it was compiled."""

    def __init__(self, all_dynamic: bool) -> None:
        self.all_dynamic = all_dynamic
        self._by_structure: dict[Hashable, _SimilarCalls] = {}

    def must_reuse(self, call: CallShapes, compiled: bool) -> bool:
        """Record a call. True if its sizes are new, and an earlier graph should have served them."""
        similar = self._by_structure.setdefault(call.structure, _SimilarCalls())
        sizes = call.sizes
        served = sizes not in similar.seen and any(_serves(*graph, sizes) for graph in similar.graphs)
        similar.seen.append(sizes)
        if compiled or not similar.graphs:
            varied = {i for i in range(len(sizes)) if self.all_dynamic or len({seen[i] for seen in similar.seen}) > 1}
            similar.graphs.append((sizes, call.marked | varied))
        return served


def _serves(compiled_at: tuple[int, ...], dynamic: frozenset[int], sizes: tuple[int, ...]) -> bool:
    """Whether a graph that was compiled at some sizes should be valid for others."""
    changed = {i for i, size in enumerate(sizes) if size != compiled_at[i]}
    # Sizes 0 and 1 always specialise.
    if not changed <= dynamic or any(min(sizes[i], compiled_at[i]) < 2 for i in changed):
        return False
    # Sizes that are equal at compile time share a symbol.
    pairs = {(compiled_at[i], sizes[i]) for i in dynamic}
    return not any(first[0] == second[0] for first, second in combinations(pairs, 2))
