import socket
import struct
import threading

import pytest

from rankwise.sandbox.caller import Caller
from rankwise.sandbox.network import Network


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("port", [53, 443])
def test_another_machine_is_refused(kind, port):
    """Only the decision is asked for. The socket is never connected."""
    network = Network()
    address = struct.pack("H", socket.AF_INET) + port.to_bytes(2) + socket.inet_aton("192.0.2.1")
    with socket.socket(type=kind) as unused, pytest.raises(ConnectionRefusedError):
        network.require_allowed(Caller(threading.get_native_id()), unused.fileno(), address)
    assert list(network.refused) == [f"192.0.2.1:{port}"]


def test_of_unix_sockets_only_name_look_ups_and_the_gpus_driver_pass():
    network = Network()
    for path in ("/run/nscd/socket", "/run/nvidia-persistenced/socket", "/tmp/nvidia-mps/control"):
        network.require_allowed_path(path)
    with pytest.raises(ConnectionRefusedError):
        network.require_allowed_path("/run/postgresql/.s.PGSQL.5432")
