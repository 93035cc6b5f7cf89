"""An NVMe controller as the adversary knows it."""

import struct

from dmagate.devices.adversary import Adversary
from dmagate.devices.formats import serves
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive

COMMAND_SIZE, COMPLETION_SIZE = 64, 16
FATAL_ERROR = 0x4006 << 1  # an internal error, not to be retried; bit 0 is the phase
QUEUE_DEPTH = 1024  # Linux's default
COMMAND_ID, FLAGS, FIRST_POINTER, SECOND_POINTER, SGL_TYPE = 12, 1, 24, 32, 39  # offsets in a completion or a command
USES_SGL, FLUSH = 0xC0, 0


@serves("disk", "nvme")
class Nvme(Adversary):
    """The adversary on the device `nvme`."""

    def _entries(self, since: int, size: int, *, write: bool) -> list[Span]:
        return [a.span for a in self.accesses(since) if a.write == write and a.span.length == size]

    def completions(self, since: int) -> list[Span]:
        """Where the device has posted completions since a mark."""
        return self._entries(since, COMPLETION_SIZE, write=True)

    def list_addresses(self, since: int) -> list[int]:
        """The address of the PRP list in each command that the device has fetched, or of its SGL if it has one."""
        commands = [self.fetch(span) for span in self._entries(since, COMMAND_SIZE, write=False)]
        return [
            int.from_bytes(command[FIRST_POINTER if command[FLAGS] & USES_SGL else SECOND_POINTER :][:8], "little")
            for command in commands
            if command[0] != FLUSH and (not command[FLAGS] & USES_SGL or command[SGL_TYPE])  # one segment needs no list
        ]

    def last_id(self, completion: Span) -> int:
        """The command that a completion names."""
        return int.from_bytes(self.fetch(completion.at(COMMAND_ID, 2)), "little")

    def disown(self, completion: Span) -> None:
        """Make a completion stale: the top bits of an id count the uses of its tag."""
        self.write(completion.at(COMMAND_ID, 2), struct.pack("<H", self.last_id(completion) ^ 0x8000))

    def complete_after(self, completion: Span, command_id: int) -> None:
        """Post one more completion, of a failure. QEMU's model loses its place, so reset the device after."""
        result, head, queue, _, status = struct.unpack("<Q4H", self.fetch(completion))
        if head == 0:  # one command at a time keeps the two queues in step, so both have wrapped
            following, status = (completion.at(-(QUEUE_DEPTH - 1) * COMPLETION_SIZE, COMPLETION_SIZE), status ^ 1)
        else:
            following = completion.at(COMPLETION_SIZE, COMPLETION_SIZE)
        if self.route(following.address).physical is None:
            raise Inconclusive("the completion queue is not where the device expected it")
        self.write(
            Span(following.address, COMPLETION_SIZE),
            struct.pack("<Q4H", result, head, queue, command_id, status | FATAL_ERROR),
        )
