"""What the recorders of one run have left on disk. Tensors are mapped, and joined from their pieces one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils import serialization

from rankwise.audit.rows import Row
from rankwise.audit.settings import messages
from rankwise.judge.shard import Box, Key, Shard, WholeTensors
from rankwise.records.findings import TensorKind

_SAVING: Any = serialization.config


def save(file: Path, step: int, pieces: Sequence[Shard], **facts: Any) -> None:
    plain = [(piece.key.kind.value, piece.key.name, piece.values, piece.shape, piece.offset) for piece in pieces]
    try:
        with _SAVING.patch({"save.compute_crc32": False}):  # It would take longer than the writing.
            torch.save({"step": step, "pieces": plain, **facts}, file)
    except RuntimeError as error:  # Its writer has no OSError for a full disk.
        raise OSError(f"cannot write {file}; set TMPDIR to a larger disk") from error


@dataclass
class Step:
    """One rank's record of one step: the gradients before it, and the weights and buffers after it.

    Step 0 has only the weights that training started from.
    """

    pieces: dict[tuple[Key, Box], Shard] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    # The parameters that had a gradient and were in no optimizer.
    unheld: set[str] = field(default_factory=set)

    def of_kind(self, kind: str) -> list[Shard]:
        return [piece for piece in self.pieces.values() if piece.key.kind == kind]


class Recording:
    def __init__(self, folder: Path, only_rank: int | None = None) -> None:
        self.folder = folder
        processes = {facts["rank"]: pid for pid, facts in messages(folder, "training").items()}
        self.ranks = sorted(rank for rank in processes if only_rank in (None, rank))
        self.steps: dict[int, dict[int, Step]] = {}
        # For each rank, what was in effect by its last step.
        self.in_effect: dict[int, dict[str, Any]] = {}
        # How many of an optimizer's parameters belong to no model.
        self.strays = 0
        for rank in self.ranks:
            for file in sorted((folder / str(processes[rank])).glob("*.pt")):
                self._read(rank, torch.load(file, map_location="cpu", mmap=True, weights_only=True))

    def _read(self, rank: int, record: dict[str, Any]) -> None:
        step = self.steps.setdefault(record["step"], {}).setdefault(rank, Step())
        for kind, name, values, shape, offset in record["pieces"]:
            piece = Shard(Key(TensorKind(kind), name), values, shape, offset)
            step.pieces[piece.key, piece.box] = piece
        step.rates |= record.get("rates", {})
        step.rows += record.get("rows", [])
        step.unheld.update(record.get("unheld", ()))
        self.strays = max(self.strays, record.get("strays", 0))
        if "in_effect" in record:
            self.in_effect[rank] = record["in_effect"]

    @property
    def last_step(self) -> int:
        """The last that every rank has taken."""
        whole = [n for n, ranks in self.steps.items() if all(r in ranks and ranks[r].rates for r in self.ranks)]
        return max(whole, default=0) if self.in_effect else 0

    def at(self, step: int, rank: int) -> Step:
        return self.steps.get(step, {}).get(rank, Step())

    def whole(self, step: int, kind: str) -> WholeTensors:
        return WholeTensors([self.at(step, rank).of_kind(kind) for rank in self.ranks])

    def anywhere(self, fact: str) -> Any:
        """The largest value of something that was in effect."""
        return max(facts[fact] for facts in self.in_effect.values())
