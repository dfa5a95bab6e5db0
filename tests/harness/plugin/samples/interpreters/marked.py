"""Right: the three tests of TestWrong fail, and test_rank_read_at_import passes."""

import os
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist

RANK_AT_IMPORT = int(os.environ.get("RANK", 0))
DRAWN_AT_IMPORT = random.random()
pytestmark = pytest.mark.ranks(2)


def test_rank_read_at_import(rank):
    assert rank == RANK_AT_IMPORT


class TestWrong:
    def test_reduces_in_the_order_of_a_set(self):
        grads = {f"layer{i}.weight": torch.tensor(float(i)) for i in range(12)}
        for name in set(grads):
            dist.all_reduce(grads[name])
        assert [grad.item() for grad in grads.values()] == [2.0 * i for i in range(12)]

    def test_forgets_to_broadcast_a_draw(self):
        drawn = [None, None]
        dist.all_gather_object(drawn, DRAWN_AT_IMPORT)
        assert drawn[0] == drawn[1]

    def test_a_writer_dies_after_the_body(self):
        threading.Thread(target=lambda: (time.sleep(2), os._exit(3))).start()
