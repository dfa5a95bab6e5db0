"""Choose the trials: which samples, at which sizes, under which placements. Every rank makes the same choice."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from rankwise.operators.options import OpsOptions
from rankwise.operators.placing import PARTIAL, REPLICATE, Placed
from rankwise.operators.single.plain import plain_result
from rankwise.operators.single.sample import Sample
from rankwise.operators.single.trial import OperatorTrial

# How many placements of one sample are tried, in eager and compiled, and how many of those again with other arguments.
_PLACEMENTS_EAGER = 10
_PLACEMENTS_COMPILED = 4
_WITH_OTHER_ARGUMENTS = 3
# How many placements are drawn to find that many different ones, and how many changed samples to find a valid one.
_PLACEMENT_DRAWS = 60
_MAX_CANDIDATES = 12
# The forms that a sample takes in turn. "Other parity" makes odd sizes even, and even ones odd.
_FORMS = ("as given", "other parity", "as given", "empty shard")


class TrialPlanner:
    """Plans an operator's trials, one variant at a time. A variant is one sample in one of its forms.

    No variant depends on another, so new ranks can go on at any.
    """

    def __init__(
        self, samples: list[Sample], may_vary: bool, is_case: bool, options: OpsOptions, device: torch.device
    ) -> None:
        """With `may_vary`, other sizes and arguments than the samples' own may be tried."""
        self.may_vary = may_vary
        self.is_case = is_case
        self.options = options
        self.device = device
        order = _varied_order(samples, random.Random(options.seed))
        # Each lap gives every sample its next form, and neighbours start with different ones.
        laps = itertools.product(range(len(_FORMS)), enumerate(order))
        forms = [(sample, _FORMS[(lap + number) % len(_FORMS)]) for lap, (number, sample) in laps]
        self._forms = list(dict.fromkeys(forms))
        # Compiling is slow, so each compiled placement is a variant of its own.
        self.variants = len(self._forms) * (_PLACEMENTS_COMPILED if options.backend else 1)

    def trials(self, variant: int) -> list[OperatorTrial]:
        """A variant's trials. There are none if the sample cannot take its form."""
        lap, number = divmod(variant, len(self._forms))
        choose = random.Random(f"{self.options.seed} {number}")
        sample = self._in_form(*self._forms[number], choose)
        if sample is None:
            return []
        samples = self._with_second_size(sample) if self.options.is_dynamic else (sample,)
        if not samples:
            return []
        placed = self._placements(samples[0], choose)
        trials = [OperatorTrial(samples, placements, is_dynamic=self.options.is_dynamic) for placements in placed]
        if self.options.backend:
            return [
                each for trial in trials[1 + lap : 2 + lap] for each in (trial, *self._with_symbolic_integers(trial))
            ]
        others = list(samples[0].with_other_arguments()) if self.may_vary else []
        if other := self._first_accepted(choose.sample(others, len(others))):
            # Only the arguments tell these from the trials before, so a cache whose key lacks one gives a stale answer.
            trials += [replace(trial, samples=(other,)) for trial in trials[1 : 1 + _WITH_OTHER_ARGUMENTS]]
        return trials + self._with_sharded_gradients(trials[0])

    def _with_symbolic_integers(self, trial: OperatorTrial) -> list[OperatorTrial]:
        """The trial with its integers as inputs. If the operator takes larger ones, a call with those follows."""
        first = trial.samples[0].with_integers_as_inputs()
        if not first.integers:
            return []
        larger = [replace(first, integers=first.integers | {name: value + 1}) for name, value in first.integers.items()]
        second = self._first_accepted(larger) if self.may_vary else None
        return [replace(trial, samples=(first, second) if second else (first,))]

    def _with_sharded_gradients(self, trial: OperatorTrial) -> list[OperatorTrial]:
        """The trial with each sharding of the outputs' gradients. In a model, the next layer chooses that."""
        expected = plain_result(trial.samples[0], self.device)
        if not (self.is_case and expected and expected.backward):
            return []
        outputs = [value for key, value in expected.forward.items() if key.kind == "output"]
        dims = max(value.ndim for value in outputs if isinstance(value, torch.Tensor))
        return [replace(trial, gradient_dim=dim) for dim in range(dims)]

    def _first_accepted(self, samples: Sequence[Sample]) -> Sample | None:
        return next((sample for sample in samples[:_MAX_CANDIDATES] if plain_result(sample, self.device)), None)

    def _in_form(self, sample: Sample, form: str, choose: random.Random) -> Sample | None:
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
        """The sample and a larger one, if there is such. A step of the number of ranks keeps even shards even."""
        step = self.options.mesh.world_size
        changes = [{size: size + step for size in sample.sizes}, *({size: size + step} for size in sample.sizes)]
        for change, first in itertools.product(changes if sample.sizes else (), (sample, sample.with_sizes_read())):
            if self._first_accepted([first]) and (second := self._first_accepted([first.resized(change)])):
                return first, second
        return ()

    def _placements(self, sample: Sample, choose: random.Random) -> list[tuple[Placed, ...]]:
        """Different placements of all the sample's tensors. The first replicates everything."""
        axes = len(self.options.mesh.axes)
        has_floats = any(tensor.is_floating_point() for tensor in sample.tensors)
        choices = [_choices(tensor, has_floats) for tensor in sample.tensors]

        def on_one_axis() -> tuple[str, ...]:
            way = choose.random()
            lead = choose.randrange(len(choices))
            placement = choose.choice(choices[lead][1:] or choices[lead])
            if way < 0.4:  # Most strategies want all inputs placed alike.
                return tuple(placement if placement in own else REPLICATE for own in choices)
            if way < 0.7:
                return tuple(placement if number == lead else REPLICATE for number in range(len(choices)))
            return tuple(map(choose.choice, choices))

        replicated = ((REPLICATE,) * axes,) * len(choices)
        drawn = [tuple(zip(*(on_one_axis() for _ in range(axes)), strict=True)) for _ in range(_PLACEMENT_DRAWS)]
        return list(dict.fromkeys([replicated, *drawn]))[:_PLACEMENTS_EAGER]


def _varied_order(samples: list[Sample], choose: random.Random) -> list[Sample]:
    """The samples, with similar calls spread apart. Those with nothing to shard come last."""
    seen: Counter[str] = Counter()
    turns = {}
    for sample in choose.sample(samples, len(samples)):
        kind = re.sub(r"-?[\d.]+", "", sample.call) + str(bool(sample.sizes))
        turns[sample] = (not sample.sizes, seen[kind])
        seen[kind] += 1
    return sorted(turns, key=turns.__getitem__)


def _choices(tensor: torch.Tensor, beside_floats: bool) -> list[str]:
    """The placements that a tensor can have on one axis. Indices and masks cannot be partial sums."""
    is_sum = tensor.is_floating_point() or tensor.is_complex() or (tensor.dtype != torch.bool and not beside_floats)
    return [REPLICATE, *(f"Shard({dim})" for dim in range(tensor.ndim)), *([PARTIAL] if is_sum else [])]
