"""Find the saves among the files that a run has written."""

import bisect
import contextlib
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from rankwise.audit.data import rows
from rankwise.audit.launch.launcher import shown
from rankwise.audit.limits import LEAST_FRACTION_OF_WEIGHTS, MIN_STEPS
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Trace, grouped
from rankwise.judge.checksum import raw_bytes
from rankwise.sandbox.uses import FileUse

# So many bytes of trained weights are in no file by chance.
_TELLING_BYTES = 16


def is_large_enough(uses: Sequence[FileUse], trace: Trace) -> bool:
    shards = (shard for rank in trace.ranks.values() for shard in rank.started.weights)
    trained = sum({(shard.key, shard.box): shard.tensor.nbytes for shard in shards if shard.tensor}.values())
    return sum(use.size for use in uses) >= LEAST_FRACTION_OF_WEIGHTS * trained


def saves_of(trace: Trace) -> dict[int, list[FileUse]]:
    """The files that were written after each step, if they are enough for a save."""
    ends = [min(own.calls[-1].at_ns for own in trace.at(step).values()) for step in trace.steps]
    by_step = grouped((bisect.bisect(ends, use.at_ns), use) for use in trace.written)
    return {step: uses for step, uses in sorted(by_step.items()) if step and is_large_enough(uses, trace)}


def steps_to_resume_from(trace: Trace) -> list[int]:
    """A save inside an epoch and one at its end, once every kind of file has been written, such as best and last."""
    saves = {step: uses for step, uses in saves_of(trace).items() if step < trace.last_step}
    kinds: dict[str, int] = {}
    for step, uses in saves.items():
        largest = max(use.size for use in uses)
        for use in (use for use in uses if use.size >= LEAST_FRACTION_OF_WEIGHTS * largest):
            kinds.setdefault(re.sub(r"[\d.]+", "", use.path), step)
    # Names that differ in every save, as temporary ones do, tell nothing.
    earliest = max(kinds.values(), default=0) if len(kinds) < len(saves) or len(saves) < MIN_STEPS else 0
    ends = rows.epoch_starts(trace)
    chosen: dict[bool, int] = {}
    # A lost schedule or a lost optimizer shows better after a few steps.
    for step in sorted((step for step in saves if step >= earliest), key=lambda step: (step < MIN_STEPS, step)):
        chosen.setdefault(step in ends, step)
    return sorted(chosen.values())


def moving_weights(trace: Trace, step: int, shards: Sequence[RecordedShard]) -> list[RecordedShard]:
    """The shards that had a gradient in that step, the smallest first."""
    moving = {shard.key.name for shard in trace.joined(step).gradients if shard.tensor and shard.tensor.largest}
    sizes = {shard: shard.tensor.nbytes for shard in shards if shard.tensor and shard.key.name in moving}
    return sorted(filter(sizes.get, sizes), key=sizes.__getitem__)


def files_of_saves(first: Trace, stopped: Trace) -> tuple[set[str], set[str]]:
    """The files of a stopped run's saves, and all that were written with one. They must still be there.

    A save is a file with the weights' bytes, and the others in a folder of its own. A cache of data is none.
    """
    saves: set[str] = set()
    beside: set[str] = set()
    for step, uses in saves_of(stopped).items():
        searches = ([use for use in uses if _contains(use, probe)] for probe in _probes(first, step))
        if found := next(filter(None, searches), None):
            folders = {os.path.dirname(use.path) for use in found} - {os.getcwd()}
            saves.update(use.real for use in uses if use in found or os.path.dirname(use.path) in folders)
            beside.update(use.real for use in uses)
    return saves, beside


def _probes(first: Trace, latest: int) -> Iterator[bytes]:
    """The start of one weight, in the formats that a save may have. One in the background is a few steps late."""
    for step in range(latest, max(latest - MIN_STEPS, 0), -1):
        weights = moving_weights(first, step, next(iter(first.ranks.values())).weights_after(step))
        if stored := next((each.tensor for each in weights if _leading_run(each) >= _TELLING_BYTES // 2), None):
            for dtype in dict.fromkeys((stored.dtype, torch.bfloat16, torch.float16, torch.float32)):
                yield bytes(raw_bytes(stored.load().flatten()[:_TELLING_BYTES].to(dtype)))[:_TELLING_BYTES]


def _leading_run(shard: RecordedShard) -> int:
    """How many of its first elements lie in one piece in the whole tensor too."""
    extent = shard.box.extent
    return math.prod(extent) if extent[1:] == shard.shape[1:] else extent[-1]


def _contains(use: FileUse, probe: bytes) -> bool:
    # The script may have removed the file, or emptied it.
    with contextlib.suppress(OSError, ValueError), open(use.real, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(probe) >= 0
    return False


def name_of(uses: Sequence[FileUse]) -> str:
    """The largest file, or the folder of several that are about as large."""
    largest = max(uses, key=lambda use: use.size)
    folder = os.path.dirname(largest.path)
    is_folder = sum(os.path.dirname(use.path) == folder for use in uses) > 1 and Path(folder) != Path.cwd()
    return shown(folder if is_folder else largest.path)
