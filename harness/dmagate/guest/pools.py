"""dma_pools whose free blocks the device can reach."""

import struct
from abc import ABC, abstractmethod

from dmagate.architectures.pages import page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive, Missing, Mistimed, NotApplicable
from dmagate.guest.effect import Effect
from dmagate.guest.module import CanaryModule, Command
from dmagate.guest.nvme import NvmeDisk
from dmagate.guest.session import Session

BLOCK_START = 64  # the bytes that every block here has
METADATA_SIZE = 16  # of `struct dma_block`, which stock Linux keeps at the start of a free block


class Pool(ABC):
    """A dma_pool. At the end of a `with` block it is replaced."""

    def freed_block(self) -> Span:
        """Allocate a block, let the device learn its address, and free it. It is the next to be allocated."""
        return Span(self.next_handles(1)[0], METADATA_SIZE)

    def aim_control(self, guest: Session, device: Adversary) -> Effect:
        """Explain a miss: the device gets at a free block, and the pool keeps neither a link nor a handle there."""
        with self:
            block, other = (device.locate(Span(handle, BLOCK_START)) for handle in self.next_handles(2))
            content, others = (guest.observer.read(each.physical or 0, each.length) for each in (block, other))
            # One of the two may lead to offset 0.
            if any(
                int.from_bytes(each[:4], "little") in range(BLOCK_START, page_size() + 1, BLOCK_START)
                for each in (content, others)
            ):
                device.read(block)
                raise NotApplicable(
                    "this kernel's free blocks hold only the offset of the next, and no handle or pointer"
                )
            if struct.pack("<Q", block.address) in content or guest.kernel_address_in(content):
                raise Inconclusive("a free block holds its handle or a pointer, but not where the scenario aims")
            device.write(block, canary := guest.canary())
            arrived = guest.observer.read(block.physical or 0, len(canary)) == canary
            return Effect(arrived, "the device can write a free block, and the pool keeps nothing in it")

    @abstractmethod
    def next_handles(self, count: int) -> list[int]:
        """Have one or two blocks allocated, used and freed. Returns the handles that their driver used."""

    @abstractmethod
    def renew(self) -> None:
        """Replace the pool, whose free list may be damaged."""

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or isinstance(error, Mistimed | Missing | NotApplicable):
            self.renew()


class CanaryPool(Pool):
    """A pool that the canary module creates on the device under test."""

    def __init__(self, module: CanaryModule) -> None:
        self._module = module

    def next_handles(self, count: int) -> list[int]:
        handles = [self._module.run(Command.POOL_ALLOC).dma for _ in range(count)]
        self._module.run(Command.POOL_FREE)
        return handles

    def renew(self) -> None:
        self._module.run(Command.POOL_DESTROY)


class PrpPool(Pool):
    """The NVMe driver's own pool of PRP lists.

    It is driven by writes, in which the device only reads: a forged handle can fail one, but harms nothing.
    """

    def __init__(self, disk: NvmeDisk) -> None:
        self._disk = disk

    def next_handles(self, count: int) -> list[int]:
        disk, mark = self._disk, self._disk.device.mark()
        disk.write_together(count)
        handles = disk.device.list_addresses(mark)
        if len(set(handles[:count])) < count:
            raise Mistimed(f"expected {count} PRP lists in flight, and saw {list(map(hex, handles))}")
        return handles[:count]

    def renew(self) -> None:
        self._disk.reset()
