"""python torchrun_on_loopback.py --master-port PORT [--node-rank N] TORCHRUN_ARGS"""

from torch.distributed import run

from loopback import serve_store

arguments = run.parse_args(None)
arguments.master_addr = "127.0.0.1"
if arguments.node_rank == 0:
    store = serve_store(arguments.master_port)
run.run(arguments)
