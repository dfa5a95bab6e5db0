"""The unsharded references of a stage: in the working dtype, and in float64."""

from collections.abc import Callable, Mapping

import torch

from rankwise.internals.distributed import plain_name
from rankwise.parity.observation import Key, Observation, Turn
from rankwise.parity.setup import Setup
from rankwise.parity.subject import Subject


class Reference:
    """The judge alone holds it, with one replica for each dp rank. Replicas share weights, but not buffers.

    If the model needs its ranks, every rank holds one replica instead.
    """

    def __init__(self, setup: Setup, make: Callable[[bool], Subject]) -> None:
        self.setup = setup
        self.replicas: list[Subject] = []
        self.random_states: list[bytes] = []
        if setup.traits.per_rank:
            self.replicas.append(make(True))
        elif setup.world.is_judge:
            for _ in setup.calls:
                self.replicas.append(make(False))
                pairs = zip(self.replicas[-1].model.parameters(), self.replicas[0].model.parameters(), strict=True)
                for own, first in pairs:
                    own.data = first.data

    def run(self, turn: Turn) -> list[Observation]:
        """What this rank's replicas observe, with parameter gradients averaged over the dp ranks."""
        setup, per_rank = self.setup, self.setup.traits.per_rank
        observations: list[Observation] = []
        mean: dict[Key, torch.Tensor] = {}
        self.random_states = []
        for index, replica in enumerate(self.replicas):
            data_rank = setup.world.data_rank if per_rank else index
            observations.append(observed := replica.run(setup.call(turn, data_rank), turn, data_rank))
            self.random_states.append(torch.get_rng_state().numpy().tobytes())
            replica.model.zero_grad()
            for key, gradient in observed.items():
                if key.kind == "grad" and isinstance(gradient, torch.Tensor):
                    share = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / len(self.replicas)
                    mean[key] = mean[key].add_(share) if key in mean else share
                    observed[key] = None
        return [observed | mean for observed in observations]

    def by_rank(self, observations: list[Observation]) -> list[Observation]:
        """On the judge, the observation that each rank is held against."""
        world = self.setup.world
        if self.setup.traits.per_rank:
            return world.collect(observations[0])
        return [observed for observed in observations for _ in range(world.tp)]

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        for replica in self.replicas[:1]:
            for name, parameter in replica.model.named_parameters():
                value = weights[plain_name(name)]
                parameter.detach().copy_(replica.convert(value.bfloat16() if self.setup.lowered else value))
