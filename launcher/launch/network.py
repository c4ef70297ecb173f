"""Addresses and listening sockets. The launcher's own sockets for a job on one node are on loopback."""

import errno
import fcntl
import ipaddress
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass

from launcher.config.schema import Config
from launcher.errors import refusal

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Claim:
    """The rendezvous port, and a name by which other launchers on this machine know that one of them has it."""

    listener: socket.socket
    name: socket.socket

    def close(self) -> None:
        self.listener.close()
        self.name.close()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def resolve(address: str) -> str:
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        why = f"{host} cannot be looked up: {getattr(error, 'strerror', error)}."
        raise refusal(f"rendezvous={address}", why, "Check the name, or give the node's address.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def listen(ip: str, port: int = 0) -> socket.socket:
    return socket.create_server((ip, port), family=_family(ip), backlog=4096)


def claim_rendezvous(config: Config) -> Claim | None:
    """The rendezvous port if this launcher is to host it, and None if it is to join another's."""
    address = str(config.rendezvous)
    (host, port), ip, alone = split_address(address), resolve(address), config.node_range[1] == 1
    if not _is_own(ip):
        if alone:
            raise refusal(
                f"rendezvous={address}", "That is not this node, and nodes=1.", "Leave it out, or add nodes=N."
            )
        return None
    # A machine may resolve its own name to a loopback address, while other nodes reach it at another address.
    everywhere = not alone and is_loopback(ip) and host not in (ip, "localhost")
    name = socket.socket(socket.AF_UNIX)
    try:
        if sys.platform == "linux":
            name.bind(f"\0amp-launcher/{ip}/{port}")
    except OSError:
        if not alone:
            name.close()
            return None
    try:
        return Claim(listen("0.0.0.0" if everywhere else ip, port), name)
    except OSError as error:
        name.close()
        if error.errno == errno.EADDRINUSE and sys.platform != "linux" and not alone:
            return None
        why = (
            f"Port {port} is already in use." if error.errno == errno.EADDRINUSE else f"Port {port}: {error.strerror}."
        )
        raise refusal(f"rendezvous={address}", why, "Choose another port, the same on all nodes.") from None


def address_towards(ip: str) -> str:
    """This machine's address on the route to `ip`. Connecting a datagram socket sends nothing."""
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return probe.getsockname()[0]


def interface_of(ip: str) -> str | None:
    if is_loopback(ip):
        return LOOPBACK_INTERFACE
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]) == ip:
                    return name
    return None


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _is_own(ip: str) -> bool:
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((ip, 0))
        except OSError:
            return False
    return True
