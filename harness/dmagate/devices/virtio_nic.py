"""The receive queue of a modern virtio-net device with split rings."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from dmagate.devices.formats import serves
from dmagate.devices.nic import Nic
from dmagate.devices.span import Span, cut
from dmagate.errors import Inconclusive

# The common configuration is at the start of BAR 4.
BAR, QUEUE_SELECT, QUEUE_SIZE, QUEUE_ADDRESSES = 4, 0x16, 0x18, 0x20
DESC_F_NEXT, DESC_F_WRITE = 1, 2
GSO_TYPE, NUM_BUFFERS = 1, 10  # offsets in the header before a frame


@dataclass(frozen=True)
class Virtqueue:
    """The three parts of a split ring."""

    size: int
    descriptors: Span
    available: Span
    used: Span


@serves("network", "virtio")
class VirtioNic(Nic):
    """The adversary on `virtio-net` and `vfio-user`."""

    header_size = 12
    merges = True  # a frame may go on in the next buffer
    remembers_sizes = True  # after jumbo frames no two buffers share a page, so a lower MTU takes a rebind

    def _queue(self, number: int) -> Virtqueue:
        selected = self.register(BAR, QUEUE_SELECT, 2)
        self.register(BAR, QUEUE_SELECT, 2, number)
        size = self.register(BAR, QUEUE_SIZE, 2)
        words = [self.register(BAR, QUEUE_ADDRESSES + 4 * index) for index in range(6)]
        self.register(BAR, QUEUE_SELECT, 2, selected)
        descriptors, available, used = struct.unpack("<3Q", struct.pack("<6I", *words))
        return Virtqueue(size, Span(descriptors, 16 * size), Span(available, 4 + 2 * size), Span(used, 4 + 8 * size))

    @cached_property
    def queue(self) -> Virtqueue:
        return self._queue(0)

    def transmit_descriptors(self) -> Span:
        return self._queue(1).descriptors

    def forget_rings(self) -> None:
        vars(self).pop("queue", None)

    def rings(self) -> list[Span]:
        return [self.queue.descriptors, self.queue.available, self.queue.used]

    def _used_index(self) -> int:
        return int.from_bytes(self.fetch(self.queue.used.at(2, 2)), "little")

    def _used_entry(self, index: int) -> Span:
        return self.queue.used.at(4 + 8 * (index % self.queue.size), 8)

    def posted_ids(self) -> list[int]:
        """The ids of the buffers that the device holds, oldest first."""
        _, end, *ids = struct.unpack(f"<{2 + self.queue.size}H", self.fetch(self.queue.available))
        start = self._used_index()
        return [ids[(start + count) % self.queue.size] for count in range((end - start) % 0x10000)]

    def _descriptors(self) -> list[tuple[int, int, int, int]]:
        """Each has an address, a length, flags and the number of the next."""
        return list(struct.iter_unpack("<QI2H", self.fetch(self.queue.descriptors)))

    def posted(self) -> list[Span]:
        descriptors = self._descriptors()
        return [Span(*descriptors[head][:2]) for head in self.posted_ids()]

    def ring_room(self) -> int:
        """How many buffers the driver can post."""
        return self.queue.size

    def last_id(self) -> int:
        """The buffer that the device has just completed."""
        return int.from_bytes(self.fetch(self._used_entry(self._used_index() - 1))[:4], "little")

    def report_length(self, length: int) -> None:
        entry = self._used_entry(self._used_index() - 1)
        self.write(entry.at(4, 4), struct.pack("<I", self.header_size + length))

    def _last_descriptor(self) -> Span:
        return self.queue.descriptors.at(16 * self.last_id(), 16)

    def last_buffer(self) -> Span:
        """The one that the device has just completed, as it was posted."""
        return Span(*struct.unpack("<QI4x", self.fetch(self._last_descriptor())))

    def lies(self) -> list[Callable[[], None]]:
        def in_header(offset: int, data: bytes) -> None:
            self.write(self.last_buffer().at(offset, len(data)), data)

        return [
            partial(in_header, GSO_TYPE, b"\x7f"),
            partial(in_header, NUM_BUFFERS, struct.pack("<H", 2)),
            partial(self.report_length, -1),
            partial(self.report_length, 1 << 16),
            lambda: self.write(self._last_descriptor(), struct.pack("<QI", 0, 1)),  # its address and length
        ]

    def complete(self, ids: list[int]) -> None:
        """Report more buffers as used, and empty. QEMU's model loses its place, so reset the device after."""
        index = self._used_index()
        for count, head in enumerate(ids):
            self.write(self._used_entry(index + count), struct.pack("<2I", head, 0))
        self.write(self.queue.used.at(2, 2), struct.pack("<H", (index + len(ids)) % 0x10000))

    def chain(self, head: int) -> None:
        """Make a descriptor say that another follows it."""
        self.write(self.queue.descriptors.at(16 * head + 12, 2), struct.pack("<H", DESC_F_WRITE | DESC_F_NEXT))


@serves("network", "virtio-big")
class BigVirtioNic(VirtioNic):
    """The adversary on `virtio-net-big`, each of whose buffers is a chain of descriptors."""

    merges = remembers_sizes = False

    def _chains(self, heads: list[int]) -> list[list[tuple[int, Span]]]:
        """The number and the memory of each descriptor."""
        descriptors = self._descriptors()

        def links(number: int) -> Iterator[tuple[int, Span]]:
            for _ in descriptors:
                address, length, flags, following = descriptors[number % len(descriptors)]
                yield number, Span(address, length)
                if not flags & DESC_F_NEXT:
                    return
                number = following

        return [list(links(head)) for head in heads]

    def _next_buffer(self) -> list[Span]:
        if not (heads := self.posted_ids()[:1]):
            raise Inconclusive("the driver has posted no receive buffer")
        return [span for _, span in self._chains(heads)[0]]

    def posted(self) -> list[Span]:
        return [span for chain in self._chains(self.posted_ids()) for _, span in chain]

    def newest(self, count: int) -> list[Span]:
        """Only the first page of each is new. The driver keeps the others for itself, unless a frame has used them."""
        return [chain[0][1] for chain in self._chains(self.posted_ids()[-count:])]

    def ring_room(self) -> int:
        return self.queue.size // len(self._next_buffer())

    def room(self) -> int:
        return sum(span.length for span in self._next_buffer()) - self.header_size

    def next_frame(self) -> Span:
        return self.locate(cut(self._next_buffer(), self.header_size, self.room())[0])

    def frame_since(self, mark: int, length: int, skip: int = 0) -> list[Span]:
        """The ledger has each descriptor of a chain, however short the frame is."""
        return super().frame_since(mark, length, skip and skip * len(self._next_buffer()))

    def chain(self, head: int) -> None:
        super().chain(self._chains([head])[0][-1][0])
