"""Builds and parses the frames on the wire."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

HARNESS_MAC = "52:54:00:00:00:fe"
ETHERNET_HEADER = 14
EXPERIMENTAL_TYPE = 0x88B5
PCAP_HEADER = struct.pack("<I2H4I", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1)  # version 2.4, whole frames, Ethernet

Family = Literal[4, 6]


@cache
def layers() -> ModuleType:
    return import_module("dmagate.traffic.layers")


def host(family: Family, network: int, number: int) -> str:
    """The guest is number 1 on each link's network, and the harness number 2."""
    return f"10.0.{network}.{number}" if family == 4 else f"fd00:{network}::{number}"


@dataclass(frozen=True)
class FramePath:
    """The addresses of a frame that the harness sends."""

    mac: str
    source: str
    destination: str

    def _frame(self, nonce: int, transport: Any, payload: bytes = b"") -> bytes:
        """scapy's `/` would copy every layer each time, which takes longer than building them."""
        link = layers().Ether(src=HARNESS_MAC, dst=self.mac)
        if ":" in self.source:
            network: Any = layers().IPv6(src=self.source, dst=self.destination, fl=nonce)
        else:
            network = layers().IP(src=self.source, dst=self.destination, id=nonce, flags="DF")
        for layer in (network, transport, payload):
            link.add_payload(layer)
        return bytes(link)

    def udp(self, nonce: int, ports: tuple[int, int], payload: bytes, *, checksum: bool = True) -> bytes:
        return self._frame(nonce, layers().UDP(sport=ports[0], dport=ports[1], chksum=None if checksum else 0), payload)

    def tcp(self, nonce: int, ports: tuple[int, int], flags: str, seq: int, ack: int, payload: bytes) -> bytes:
        header = layers().TCP(
            sport=ports[0], dport=ports[1], flags=flags, seq=seq % 2**32, ack=ack % 2**32, window=0xFFFF
        )
        return self._frame(nonce, header, payload)

    def ping(self, nonce: int) -> bytes:
        return self._frame(
            nonce, layers().ICMPv6EchoRequest(seq=nonce) if ":" in self.source else layers().ICMP(seq=nonce)
        )

    def ignored(self) -> bytes:
        """A frame that no protocol wants, and that is too long for a driver to copy."""
        return bytes(layers().Ether(src=HARNESS_MAC, dst=self.mac, type=EXPERIMENTAL_TYPE) / bytes(400))


@dataclass(frozen=True)
class Seen:
    """A frame that the guest sent."""

    kind: Literal["udp", "tcp", "pong", "other"]
    source_port: int = 0
    port: int = 0
    seq: int = 0
    flags: str = ""
    payload: bytes = b""


def parse(frame: bytes) -> Seen:
    layer = layers().Ether(frame).payload.payload if len(frame) >= ETHERNET_HEADER else None
    if isinstance(layer, layers().UDP):
        return Seen("udp", layer.sport, layer.dport, payload=bytes(layer.payload))
    if isinstance(layer, layers().TCP):
        return Seen("tcp", layer.sport, layer.dport, layer.seq, str(layer.flags))
    if isinstance(layer, layers().ICMPv6EchoReply) or (isinstance(layer, layers().ICMP) and layer.type == 0):
        return Seen("pong", seq=layer.seq)
    return Seen("other")


def pong(frame: bytes) -> bytes | None:
    """The answer, if the frame is a ping."""
    if len(frame) < ETHERNET_HEADER:
        return None
    network = (link := layers().Ether(frame)).payload
    if isinstance(ping := network.payload, layers().ICMPv6EchoRequest):
        answer = layers().ICMPv6EchoReply(id=ping.id, seq=ping.seq, data=ping.data)
    elif isinstance(ping, layers().ICMP) and ping.type == 8:
        answer = layers().ICMP(type=0, id=ping.id, seq=ping.seq) / bytes(ping.payload)
    else:
        return None
    back = type(network)(src=network.dst, dst=network.src)
    return bytes(layers().Ether(src=HARNESS_MAC, dst=link.src) / back / answer)


def pcap(captured: Iterable[bytes]) -> bytes:
    """A capture file. Its time stamps only count the frames, since the guest's clock stops during a trial.

    Every cell has one, also on a disk, and no run should wait for scapy to load just for that.
    """
    records = (struct.pack("<4I", 0, at, len(frame), len(frame)) + frame for at, frame in enumerate(captured))
    return PCAP_HEADER + b"".join(records)
