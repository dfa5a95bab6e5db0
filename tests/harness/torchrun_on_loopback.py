"""torchrun, with its store on loopback only. Its own listens on every interface, whatever --master-addr says.

python torchrun_on_loopback.py --master-port PORT [--node-rank N] TORCHRUN_ARGS
"""

import socket

from torch.distributed import TCPStore, run

arguments = run.parse_args(None)
arguments.master_addr = "127.0.0.1"
if arguments.node_rank == 0:
    address = (arguments.master_addr, arguments.master_port)
    listener = socket.create_server(address)
    # torchrun's store is multi-tenant, so it joins a server that this process already has on its port.
    store = TCPStore(*address, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.run(arguments)
