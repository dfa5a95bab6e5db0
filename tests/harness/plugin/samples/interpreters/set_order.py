"""Right: fails, since each interpreter orders a set of strings in its own way."""

import torch
import torch.distributed as dist

from two_ranks import TwoRanks


class TestSetOrder(TwoRanks):
    def test_reduce_in_the_order_of_a_set(self):
        self.connect()
        grads = {f"layer{i}.weight": torch.tensor(float(i)) for i in range(12)}
        for name in set(grads):  # The bug: no sorted().
            dist.all_reduce(grads[name])
        self.assertEqual([g.item() for g in grads.values()], [2.0 * i for i in range(12)])
