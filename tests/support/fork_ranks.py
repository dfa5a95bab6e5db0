"""python fork_ranks.py RANKS SCRIPT [ARGUMENT...]: as torchrun on loopback, with one import of torch."""

import os
import runpy
import socket
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch.distributed.fsdp

size, sys.argv = sys.argv[1], sys.argv[2:]
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo")
for rank in map(str, range(int(size))):
    if os.fork() == 0:
        listener.close()
        np.random.seed()  # Under torchrun, each rank has a state of its own.
        os.environ.update(RANK=rank, LOCAL_RANK=rank)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()

store = torch.distributed.TCPStore(
    "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
)
failed = any(os.wait()[1] for _ in range(int(size)))
os._exit(failed)
