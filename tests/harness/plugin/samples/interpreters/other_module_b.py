"""Right: the first fails and the second passes, whatever else is collected. A spawned rank imports only this file."""

import torch

from two_ranks import TwoRanks


class TestOtherModule(TwoRanks):
    def test_small_update_survives(self):
        self.assertGreater((torch.ones(()) + 1e-9).item(), 1.0)

    def test_gradient_takes_four_bytes(self):
        self.assertEqual(torch.ones(1).element_size(), 4)
