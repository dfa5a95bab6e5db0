"""Choose the trials: which samples, at which sizes, under which placements. Every rank makes the same choice."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.operators.options import Options
from rankwise.operators.plain import expected_of
from rankwise.operators.sample import Sample, tensor_name

REPLICATE, PARTIAL = "Replicate()", "Partial()"
# Of one tensor: its placement on each axis of the mesh, as source text.
Placed = tuple[str, ...]
_PLACEMENTS_EAGER, _PLACEMENTS_COMPILED, _WITH_OTHER_ARGUMENTS = 10, 4, 3
# The share that each form of a sample gets.
_FORMS = ("as given", "other parity", "as given", "empty shard")


@dataclass(frozen=True, eq=False)
class Trial:
    """Samples of one call, run in order on the same placements. Only dynamic shapes have a second one."""

    samples: tuple[Sample, ...]
    placements: tuple[Placed, ...]
    # The outputs' gradients arrive sharded along this dimension. Without one, they arrive placed as the outputs are.
    gradient_dim: int | None = None

    @property
    def is_replicated(self) -> bool:
        inputs = {placement for placed in self.placements for placement in placed}
        return inputs == {REPLICATE} and self.gradient_dim is None

    def with_randomness(self) -> "Trial":
        return replace(self, samples=tuple(sample.with_randomness() for sample in self.samples))

    def traits(self, mesh: Sequence[int]) -> tuple[str, ...]:
        """What is special about the placements."""
        found = set() if self.gradient_dim is None else {"a sharded gradient"}
        for shape, placed in zip(self.samples[0].shapes, self.placements, strict=True):
            for dim, size in enumerate(shape):
                parts = math.prod(n for n, placement in zip(mesh, placed, strict=True) if placement == f"Shard({dim})")
                if parts > 1:
                    is_empty = math.ceil(size / parts) * (parts - 1) >= size
                    found.add("an empty shard" if is_empty else "uneven shards" if size % parts else "even shards")
            found |= {"a Partial"} if PARTIAL in placed else set()
        return tuple(sorted(found)) or ("replicas",)

    def __str__(self) -> str:
        inputs = []
        for number, placed in enumerate(self.placements):
            shapes = " then ".join(str(list(sample.shapes[number])) for sample in self.samples)
            inputs.append(f"{tensor_name(number)}: {shapes} {' '.join(placed)}")
        if self.gradient_dim is not None:
            inputs.append(f"the gradient: Shard({self.gradient_dim})")
        return f"{self.samples[0].call} with {'; '.join(inputs)}"

    def simpler(self) -> Iterator["Trial"]:
        """Each differs in one way. The operator may refuse some."""
        for number, placed in enumerate(self.placements):
            for axis in (axis for axis, placement in enumerate(placed) if placement != REPLICATE):
                own = (*placed[:axis], REPLICATE, *placed[axis + 1 :])
                yield replace(self, placements=(*self.placements[:number], own, *self.placements[number + 1 :]))
        if len(self.samples) == 1:
            for size, smaller in itertools.product(self.samples[0].sizes, (2, 3, 4)):
                if smaller < size:
                    yield replace(self, samples=(self.samples[0].resized({size: smaller}),))


class Chooser:
    """Trials come in rounds, one for each sample and form. A round depends on no other, so a run can go on at any."""

    def __init__(
        self, samples: list[Sample], may_vary: bool, is_case: bool, options: Options, device: torch.device
    ) -> None:
        self.may_vary, self.is_case, self.options, self.device = may_vary, is_case, options, device
        order = _unlike_first(samples, random.Random(options.seed))
        # Each pass gives every sample its next form, and neighbours start with different ones.
        forms = itertools.product(range(len(_FORMS)), enumerate(order))
        rounds = [(sample, _FORMS[(turn + number) % len(_FORMS)]) for turn, (number, sample) in forms]
        self.forms = list(dict.fromkeys(rounds))
        # A compile is dear, so each has a round of its own.
        self.count = len(self.forms) * (_PLACEMENTS_COMPILED if options.backend else 1)

    def trials(self, number: int) -> list[Trial]:
        """Empty if the sample cannot take the round's form."""
        turn, number = divmod(number, len(self.forms))
        choose = random.Random(f"{self.options.seed} {number}")
        sample = self._formed(*self.forms[number], choose)
        samples = sample and (self._with_second_size(sample) if self.options.is_dynamic else (sample,))
        if not samples:
            return []
        trials = [Trial(samples, placements) for placements in self._placements(samples[0], choose)]
        if self.options.backend:
            return trials[1 + turn : 2 + turn]
        others = list(samples[0].with_other_arguments()) if self.may_vary else []
        if other := self._first_accepted(choose.sample(others, len(others))):
            # Only the arguments tell these from the trials before, so a cache whose key lacks one gives a stale answer.
            trials += [replace(trial, samples=(other,)) for trial in trials[1 : 1 + _WITH_OTHER_ARGUMENTS]]
        return trials + self._with_sharded_gradients(trials[0])

    def _with_sharded_gradients(self, trial: Trial) -> list[Trial]:
        """In a model the next layer places the gradient, so backward's rule meets placements that no output has."""
        expected = expected_of(trial.samples[0], self.device)
        if not (self.is_case and expected and expected.backward):
            return []
        outputs = [value for key, value in expected.forward.items() if key.kind == "output"]
        dims = max(value.ndim for value in outputs if isinstance(value, torch.Tensor))
        return [replace(trial, gradient_dim=dim) for dim in range(dims)]

    def _first_accepted(self, samples: Sequence[Sample]) -> Sample | None:
        return next((sample for sample in samples[:12] if expected_of(sample, self.device)), None)

    def _formed(self, sample: Sample, form: str, choose: random.Random) -> Sample | None:
        if form == "as given":
            return self._first_accepted([sample])
        sizes = choose.sample(sample.sizes, len(sample.sizes))
        if form == "empty shard":
            changes = [{size: 1} for size in sizes]
        else:
            changes = [{size: size + 1 for size in sizes}, *({size: size + 1} for size in sizes)] if sizes else []
        bases = [sample, sample.with_sizes_read()] if self.may_vary else []
        return self._first_accepted([base.resized(change) for change in changes for base in bases])

    def _with_second_size(self, sample: Sample) -> tuple[Sample, ...]:
        """A step of the number of ranks keeps even shards even."""
        step = self.options.mesh.world_size
        changes = [{size: size + step for size in sample.sizes}, *({size: size + step} for size in sample.sizes)]
        for change, first in itertools.product(changes if sample.sizes else (), (sample, sample.with_sizes_read())):
            if self._first_accepted([first]) and (second := self._first_accepted([first.resized(change)])):
                return first, second
        return ()

    def _placements(self, sample: Sample, choose: random.Random) -> list[tuple[Placed, ...]]:
        """The first replicates everything."""
        axes = len(self.options.mesh.axes)
        has_floats = any(tensor.is_floating_point() for tensor in sample.tensors)
        choices = [_choices(tensor, has_floats) for tensor in sample.tensors]

        def on_one_axis() -> tuple[str, ...]:
            way, lead = choose.random(), choose.randrange(len(choices))
            placement = choose.choice(choices[lead][1:] or choices[lead])
            if way < 0.4:  # Most strategies want all inputs placed alike.
                return tuple(placement if placement in own else REPLICATE for own in choices)
            if way < 0.7:
                return tuple(placement if number == lead else REPLICATE for number in range(len(choices)))
            return tuple(map(choose.choice, choices))

        replicated = ((REPLICATE,) * axes,) * len(choices)
        drawn = [tuple(zip(*(on_one_axis() for _ in range(axes)), strict=True)) for _ in range(60)]
        return list(dict.fromkeys([replicated, *drawn]))[:_PLACEMENTS_EAGER]


def _unlike_first(samples: list[Sample], choose: random.Random) -> list[Sample]:
    """Calls that differ only in their numbers take turns with other calls. Those with nothing to shard come last."""
    seen: Counter[str] = Counter()
    turns = {}
    for sample in choose.sample(samples, len(samples)):
        kind = re.sub(r"-?[\d.]+", "", sample.call) + str(bool(sample.sizes))
        turns[sample] = (not sample.sizes, seen[kind])
        seen[kind] += 1
    return sorted(turns, key=turns.__getitem__)


def _choices(tensor: torch.Tensor, beside_floats: bool) -> list[str]:
    """Indices and masks are no sums."""
    is_sum = tensor.is_floating_point() or tensor.is_complex() or (tensor.dtype != torch.bool and not beside_floats)
    return [REPLICATE, *(f"Shard({dim})" for dim in range(tensor.ndim)), *([PARTIAL] if is_sum else [])]
