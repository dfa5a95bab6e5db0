"""Run a function on two Gloo ranks, with torch alone. Each file beside this one shows a bug of known_bugs.toml."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def run_rank(rank, count, folder, store, function):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", TORCHINDUCTOR_CACHE_DIR=folder)
    dist.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    torch.manual_seed(0)
    function(init_device_mesh("cpu", (count,), mesh_dim_names=("tp",)))
    dist.barrier()
    dist.destroy_process_group()


def launch(count, function, cache):
    with tempfile.TemporaryDirectory() as folder:
        arguments = count, cache, f"{folder}/store", function
        torch.multiprocessing.start_processes(run_rank, arguments, count, start_method="fork")


def on_ranks(count, function):
    with tempfile.TemporaryDirectory() as cache:
        launch(count, function, cache)


def on_two_ranks(function):
    on_ranks(2, function)
