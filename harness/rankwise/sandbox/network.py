"""Let the script reach its own processes, and no other service."""

import errno
import os
import re
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import psutil

from rankwise.sandbox.caller import Caller, call_error

# So that these libraries take what they have cached, and do not wait for their servers.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "offline"}
# The Unix sockets that look up the names of hosts and users, and those of the GPU's driver.
_SYSTEM_SOCKETS = re.compile(
    r"(/var)?/run/(nscd|nslcd|systemd/(resolve|userdb)|avahi-daemon|samba/winbindd|nvidia[^/]*)/"
    r"|/var/lib/sss/pipes/nss|/tmp/nvidia-mps/|@(cuda-uvmfd-|nvidia)"
)
_NAME_PORT, _LISTENING = 53, "0A"
Address = IPv4Address | IPv6Address


def unix_name(address: bytes) -> str | None:
    """A Unix socket's path, or its abstract name behind a null character."""
    if len(address) < 3 or struct.unpack_from("H", address) != (socket.AF_UNIX,):
        return None
    return os.fsdecode(address[2:] if address[2] == 0 else address[2:].partition(b"\0")[0])


class Network:
    """A socket is the script's own if one of its processes has bound it, or has listened or sent on it."""

    def __init__(self) -> None:
        # The services that the script was kept from, in order.
        self.refused: dict[str, None] = {}
        self._own_sockets: set[str] = set()

    def claim(self, caller: Caller, descriptor: int) -> None:
        self._own_sockets.add(caller.name_of(descriptor).removeprefix("socket:[").removesuffix("]"))

    def require_allowed_path(self, path: str) -> None:
        """Raise unless the script may use this Unix socket, which exists and is not its own."""
        driver = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
        if not _SYSTEM_SOCKETS.match(path) and not (driver and os.path.dirname(path) == os.path.realpath(driver)):
            raise self._refusal(path)

    def require_allowed(self, caller: Caller, descriptor: int, address: bytes) -> None:
        """Raise unless the script may reach this address. A Unix socket's path is judged above."""
        (family,) = struct.unpack_from("H", address.ljust(2, b"\0"))
        self.claim(caller, descriptor)
        if family in (socket.AF_INET, socket.AF_INET6):
            protocol = os.getxattr(caller.open_file(descriptor), "system.sockprotoname").decode()
            self._require_allowed_port(caller, protocol[:3].lower(), *_host_and_port(family, address.ljust(24, b"\0")))
        elif name := unix_name(address):
            name = name.replace("\0", "@")
            rows = (line.rstrip("\n").split(None, 7) for line in _table(caller, "unix"))
            inodes = {row[6] for row in rows if row[7:] == [name] and row[5] == "01"}  # Not those that it accepted.
            if not inodes:
                raise call_error(errno.ECONNREFUSED)
            if not inodes <= self._own_sockets and not _SYSTEM_SOCKETS.match(name):
                raise self._refusal(name)
        elif family not in (socket.AF_UNSPEC, socket.AF_UNIX, socket.AF_NETLINK):
            raise self._refusal(f"an address of family {family}")

    def _require_allowed_port(self, caller: Caller, protocol: str, host: Address, port: int) -> None:
        if port == _NAME_PORT and host in _name_servers():
            return
        name = f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"
        if protocol not in ("tcp", "udp") or not is_this_machine(host):
            raise self._refusal(name)
        inodes = set(_listeners(caller, protocol, host, port))
        if not inodes <= self._own_sockets:
            raise self._refusal(name)
        if not inodes and protocol == "tcp":  # Ranks connect before their store listens.
            raise call_error(errno.ECONNREFUSED)

    def _refusal(self, service: str) -> OSError:
        self.refused[service] = None
        return call_error(errno.ECONNREFUSED)


def is_this_machine(host: Address) -> bool:
    if host.is_loopback or host.is_unspecified:
        return True
    return any(each.address.partition("%")[0] == str(host) for own in psutil.net_if_addrs().values() for each in own)


def _plain(host: Address) -> Address:
    return (host.ipv4_mapped or host) if isinstance(host, IPv6Address) else host


def _host_and_port(family: int, address: bytes) -> tuple[Address, int]:
    return _plain(ip_address(address[4:8] if family == socket.AF_INET else address[8:24])), int.from_bytes(address[2:4])


def _name_servers() -> list[Address]:
    file = Path("/etc/resolv.conf")
    text = file.read_text(errors="replace") if file.exists() else ""
    return [ip_address(each) for each in re.findall(r"^nameserver\s+([\da-fA-F.:]+)", text, re.M) or ["127.0.0.1"]]


def _table(caller: Caller, name: str) -> Iterator[str]:
    path = f"/proc/{caller.thread}/net/{name}"
    if os.path.exists(path):  # IPv6 may be off.
        with open(path, errors="surrogateescape") as file:
            next(file)
            yield from file


def _listeners(caller: Caller, protocol: str, host: Address, port: int) -> Iterator[str]:
    """The inodes of the sockets that could get what is sent there."""
    for table in (protocol, f"{protocol}6"):
        for row in map(str.split, _table(caller, table)):
            if protocol == "tcp" and row[3] != _LISTENING:
                break  # Those come first.
            words, _, own_port = row[1].partition(":")
            if int(own_port, 16) == port:
                packed = b"".join(struct.pack("I", int(word, 16)) for word in re.findall(".{8}", words))
                bound = _plain(ip_address(packed))
                if bound == host or host.is_unspecified or (bound.is_unspecified and bound.version >= host.version):
                    yield row[9]
