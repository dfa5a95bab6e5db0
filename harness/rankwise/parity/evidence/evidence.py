"""All the evidence that one rank gathers in one stage."""

import contextlib
from collections.abc import Sequence

from torch import nn

from rankwise.internals import dynamo
from rankwise.parity.evidence.compilation import CompileEvidence
from rankwise.parity.evidence.features import CutEvidence, DeviceEvidence, RecomputationEvidence
from rankwise.parity.evidence.unproven import Unproven
from rankwise.parity.layout import Layout
from rankwise.parity.wording import Message
from rankwise.records.clues import Clue
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Proof
from rankwise.usage.meter import IDLE, Meter


class Evidence:
    """The evidence for each feature of a recipe. Hooks on the model report to its parts."""

    def __init__(self, recipe: Recipe, compiles: bool, limit_hits: Sequence[str] = (), meter: Meter = IDLE) -> None:
        self.meter = meter
        self.cuts = CutEvidence(Layout.of(recipe))
        self.recomputation = RecomputationEvidence()
        self.device = DeviceEvidence(recipe.device)
        self.compilation = CompileEvidence(self.recomputation, limit_hits, meter) if compiles else None
        # In eager: the blocks that the last iteration entered.
        self.entered_blocks: set[str] = set()
        self._in_block = contextlib.ExitStack()
        self._trains = not recipe.eval
        self._clues: set[Clue] = set()

    def watch_block(self, name: str, block: nn.Module, in_compiled_model: bool) -> None:
        if self.compilation is None:
            block.register_forward_pre_hook(lambda *_: self._enter_block(name))
            block.register_forward_hook(lambda *_: self._in_block.close(), always_call=True)
        elif in_compiled_model:
            self.compilation.watch_block_in_model(name, block)

    def _enter_block(self, name: str) -> None:
        self.entered_blocks.add(name)
        self._in_block.enter_context(self.meter.block(name))

    def begin_iteration(self) -> None:
        self.recomputation.in_backward = False
        self.entered_blocks = set()
        if self.compilation:
            self.compilation.begin()

    def add_clue(self, clue: Clue) -> None:
        self._clues.add(clue)

    def clues(self) -> set[Clue]:
        got_pending_collective = self.compilation and self.compilation.got_pending_collective
        return self._clues | ({Clue.PENDING_INPUT} if got_pending_collective else set())

    def first_unproven(self) -> Unproven | None:
        """At the end of the stage: the first of the recipe's claims that lacks its evidence."""
        by_iteration = [*self.device.unproven, *(self.compilation.unproven if self.compilation else ())]
        if by_iteration:
            return min(by_iteration, key=lambda each: each.iteration.number if each.iteration else 0)
        readings = self.meter.readings().values()
        sent_along = {each.axis for reading in readings for each in reading.usage.collectives} if readings else None
        if axis := self.cuts.unused_axis(sent_along):
            return Unproven("error", Message.NOTHING_SHARDED.format(axis=axis))
        if self._trains and self.recomputation.is_missing:
            return Unproven("uncompiled" if self.compilation else "error", Message.NOTHING_RECOMPUTED)
        return None

    def notes(self) -> list[str]:
        """The first module that compiled again stands for the others, which share its code."""
        return list(self.compilation.compiled_again.values())[:1] if self.compilation else []

    def proof(self) -> Proof:
        graphs = self.compilation.graphs if self.compilation else set()
        return Proof(
            graphs=len(graphs),
            graph_breaks=sum(dynamo.graph_breaks().values()) if self.compilation else 0,
            symbolic_dims=max((graph.symbols for graph in graphs), default=0),
            dynamic_shapes=self.compilation.dynamic_shapes if self.compilation else "off",
            tp_parameters=self.cuts.parameters,
            tp_inputs=self.cuts.inputs,
            plain_slices=self.cuts.slices,
            recomputed=self.recomputation.recomputed,
            device_executions=self.device.executions,
            fallbacks=self.device.fallbacks,
            backends=tuple(sorted({graph.backend for graph in graphs})),
        )
