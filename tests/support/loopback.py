"""torch's store listens on every interface, whatever the master's address says. This one is on loopback only."""

import socket

from torch.distributed import TCPStore


def serve_store(port):
    """Keep the result. torch's stores are multi-tenant, so they join a server that their process has on that port."""
    listener = socket.create_server(("127.0.0.1", port))
    return TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
