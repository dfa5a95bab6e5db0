import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Shard

from against_plain import place
from two_ranks import run_rank

# Under torchrun each rank has a hash seed of its own. A Partial's hash, and so its place in a set, depends on it.
HASH_SEEDS = "2469594617", "1556325973"


def show(mesh):
    x = place(torch.rand(1, 1, requires_grad=True), mesh, Shard(0))
    target = place(torch.rand(1, 1, requires_grad=True), mesh, Partial())
    loss = torch.nn.functional.binary_cross_entropy(x, target, reduction="none").full_tensor().square().sum()
    chosen = [None, None]
    dist.all_gather_object(chosen, [each.placements for each in torch.autograd.grad(loss, (x, target))])
    if chosen[0] != chosen[1]:
        raise RuntimeError(f"the ranks have chosen different placements: {chosen}")


def run_spawned(_, rank, folder):
    run_rank(rank, 2, folder, f"{folder}/store", show)


def spawn(rank, folder):
    os.environ["PYTHONHASHSEED"] = HASH_SEEDS[rank]
    torch.multiprocessing.spawn(run_spawned, (rank, folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(spawn, (folder,), 2, start_method="fork")
