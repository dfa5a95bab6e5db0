import faulthandler

import torch
import torch.distributed as dist
from torch._dispatch.python import enable_python_dispatcher

from two_ranks import on_two_ranks


def show(mesh):
    """The collectives of the partitioner's `_sync_decision_cross_ranks`, often enough for the race to be lost.

    AOTAutograd runs them under the Python dispatcher, which holds the GIL while it waits for the lock of Gloo's queue.
    Gloo's thread holds that lock while it waits for the GIL, to free the tensors of the collective before.
    """
    with enable_python_dispatcher():
        for _ in range(3000):
            faulthandler.dump_traceback_later(20, exit=True)
            dist.all_gather_object([None, None], "saved")
            dist.all_reduce(torch.tensor([1, 2]))
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    on_two_ranks(show)
