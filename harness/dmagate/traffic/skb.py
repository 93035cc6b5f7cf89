"""Finds a packet in a stopped kernel, by the kernel's own struct layouts or else by their shape."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from dmagate.guest.stops import Stop
from dmagate.traffic.flows import Packet
from dmagate.traffic.frames import ETHERNET_HEADER

SKB_SIZE = 256
FIELDS = {"tail": 4, "end": 4, "head": 8, "data": 8}  # of struct sk_buff, with their sizes
SHAPES = (struct.Struct("<8x2I2Q"), struct.Struct("<4x2I4x2Q"))  # without and with padding before head
HEADERS = 128  # the IP header lies within this many bytes before skb->data
SHARED_INFO = {"hwtstamps": 16, "dataref": 32}  # for a kernel that does not say
MAX_USERS = 16


@dataclass(frozen=True)
class Skb:
    """Kernel addresses of the parts of a received packet."""

    frame: int  # where the frame would start, going by its IP header
    shared_info: int
    time_stamp: int  # the hardware's, in the shared info


def _readings(stop: Stop, address: int, layout: Mapping[str, int]) -> Iterator[tuple[int, ...]]:
    """What FIELDS may hold. They have followed each other since Linux 2.6.22."""
    if FIELDS.keys() <= layout.keys():
        skb = stop.read(address, max(layout[name] + size for name, size in FIELDS.items())) or b""
        yield tuple(int.from_bytes(skb[layout[name] :][:size], "little") for name, size in FIELDS.items())
    else:
        skb = stop.read(address, SKB_SIZE) or b""
        yield from (shape.unpack_from(skb, at) for at, shape in product(range(0, len(skb) - 31, 8), SHAPES))


def find_skb(stop: Stop, address: int, packet: Packet) -> Skb | None:
    """Read the sk_buff at `address`, if it holds `packet`.

    An offset is trusted only if it leads to the packet's nonce, and to a shared info that counts a user.
    """
    layouts, in_kernel = stop.machine.spec.kernel.layouts, stop.machine.spec.architecture.is_kernel_address
    shared = SHARED_INFO | dict(layouts.get("skb_shared_info", {}))
    # The start of the IP header has the nonce, and routing does not change it.
    start = packet.frame[ETHERNET_HEADER:][:6]
    for tail, end, head, data in _readings(stop, address, layouts.get("sk_buff", {})):
        if in_kernel(head) and head <= data <= head + tail <= head + end < head + (1 << 17):
            first = max(head, data - HEADERS)
            found = (stop.read(first, data - first + len(start)) or b"").rfind(start)
            users = int.from_bytes(stop.read(head + end + shared["dataref"], 2) or b"", "little")
            if found >= 0 and 0 < users <= MAX_USERS:
                return Skb(first + found - ETHERNET_HEADER, head + end, head + end + shared["hwtstamps"])
    return None
