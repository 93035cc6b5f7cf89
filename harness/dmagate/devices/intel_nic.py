"""The receive rings of Intel's 82574 (e1000e) and 82576 (igb)."""

import struct
from collections.abc import Callable
from functools import cached_property, partial

from dmagate.architectures.pages import page_size
from dmagate.devices.formats import serves
from dmagate.devices.nic import Nic
from dmagate.devices.span import Span

RCTL, RCTL_PACKET_SPLIT = 0x100, 1 << 10
# Offsets in a ring's block of registers
BASE_LOW, BASE_HIGH, LENGTH, HEAD, TAIL = 0x0, 0x4, 0x8, 0x10, 0x18
WRITTEN_STATUS, WRITTEN_LENGTH = 8, 12  # offsets in a descriptor that has been written back
END_OF_PACKET, VLAN, CHECKSUM_ERRORS, FRAME_ERRORS = 1 << 1, 1 << 3, 0x60 << 24, 0x97 << 24
SPLIT_HEADER_SIZE = 128
UNUSED = (1 << 64) - 1


@serves("network", "e1000e")
class E1000e(Nic):
    receive, transmit = 0x2800, 0x3800
    buffer_size = 1522

    def _ring(self, block: int) -> Span:
        low, high, length = (self.register(0, block + offset) for offset in (BASE_LOW, BASE_HIGH, LENGTH))
        return Span(high << 32 | low, length)

    @cached_property
    def _layout(self) -> tuple[Span, Span, bool]:
        return (self._ring(self.receive), self._ring(self.transmit), bool(self.register(0, RCTL) & RCTL_PACKET_SPLIT))

    def forget_rings(self) -> None:
        vars(self).pop("_layout", None)

    def rings(self) -> list[Span]:
        return list(self._layout[:2])

    def posted(self) -> list[Span]:
        ring, _, split = self._layout
        # Head and tail count 16 bytes, also when a descriptor has 32.
        head, tail = (16 * self.register(0, self.receive + offset) for offset in (HEAD, TAIL))
        owned = (self.fetch(ring) * 2)[head : head + (tail - head) % ring.length]
        if not split:
            return [Span(address, self.buffer_size) for address, _ in struct.iter_unpack("<2Q", owned)]
        return [
            Span(address, page_size() if place else SPLIT_HEADER_SIZE)
            for descriptor in struct.iter_unpack("<4Q", owned)
            for place, address in enumerate(descriptor)
            if address != UNUSED
        ]

    def _last_filled(self) -> Span:
        ring = self._layout[0]
        return ring.at(16 * (self.register(0, self.receive + HEAD) - 1) % ring.length, 16)

    def report_length(self, length: int) -> None:
        self.write(self._last_filled().at(WRITTEN_LENGTH, 2), struct.pack("<H", length))

    def _flip_status(self, bits: int) -> None:
        status = self._last_filled().at(WRITTEN_STATUS, 4)
        self.write(status, struct.pack("<I", int.from_bytes(self.fetch(status), "little") ^ bits))

    def lies(self) -> list[Callable[[], None]]:
        flips = [partial(self._flip_status, bits) for bits in (FRAME_ERRORS, CHECKSUM_ERRORS, VLAN, END_OF_PACKET)]
        return [*flips, partial(self.report_length, 60)]

    def transmit_descriptors(self) -> Span:
        return self._layout[1]


@serves("network", "igb")
class Igb(E1000e):
    receive, transmit = 0xC000, 0xE000
    buffer_size = 1536
