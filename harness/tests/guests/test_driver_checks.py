"""The checks of `dma.distrust=1` that no scenario reaches."""

import struct

from stack import attacked

from dmagate import PAGE, Call, Flow, Sys
from dmagate.devices.intel_nic import HEAD
from dmagate.devices.nvme import COMMAND_SIZE
from dmagate.devices.span import Span

SPLIT_DESCRIPTOR, SECOND_PAGE_LENGTH = 32, 20
NEXT_GENERATION = 0x1000
IO_VECTOR = 0x2000 + 16  # in QEMU's NVMe controller: the MSI-X entry of the first I/O queue


def drops_a_split_frame_with_a_false_length(setup):
    """The datagram ends in the first page and the rest is padding, so a frame that was only cut short would arrive."""
    with attacked(setup.spec("shadow", "e1000e", "intel", "dma.distrust=1")) as guest:
        listener = guest.net.datagrams(Flow(size=8000))
        nic, arrived = listener.link.device, {}
        for length in (2000, PAGE + 1):
            packet = listener.packet(payload=bytes(400))
            with listener.link.receiving(packet.frame.ljust(8000, b"\0")):
                ring = nic.rings()[0]
                filled = (16 * nic.register(0, nic.receive + HEAD) - SPLIT_DESCRIPTOR) % ring.length
                nic.write(ring.at(filled + SECOND_PAGE_LENGTH, 2), struct.pack("<H", length))
            arrived[length] = listener.arrival_if_any(packet) is not None
    assert arrived == {2000: True, PAGE + 1: False}


def refuses_a_completion_before_the_submission(setup):
    with attacked(setup.spec("hardened", "nvme", "intel")) as guest:
        disk, nvme, machine = guest.nvme, guest.nvme.device, guest.machine
        write = [Call(Sys.PWRITE, disk._direct, guest.inbox, PAGE, 0, may_fail=True)]
        guest.agent.shell("echo 8 >/proc/sys/kernel/printk")
        guest.agent.run(Call(Sys.SCHED_SETAFFINITY, 0, 8, struct.pack("<Q", 1)))
        mark = nvme.mark()
        guest.agent.run(*write * 3)
        last = nvme.completions(mark)[-1]
        guessed = (nvme.last_id(last) + NEXT_GENERATION) % 0x10000

        mark = nvme.mark()
        with guest.stops.at(["nvme_submit_cmds", "nvme_sq_copy_cmd"], by=lambda: guest.agent.submit(write)):
            nvme.complete_after(last, guessed)
            address, data = (nvme.register(0, IO_VECTOR + offset) for offset in (0, 8))
            nvme.write(Span(address, 4), struct.pack("<I", data))

        def fetched():
            return [each.span for each in nvme.accesses(mark) if not each.write and each.span.length == COMMAND_SIZE]

        refusal = f"invalid id {guessed} completed"
        machine.board.wait(machine.console, lambda: (refusal in machine.console.text() and fetched()) or None, 10)
        assert refusal in machine.console.text()
        assert nvme.fetch(fetched()[0].at(2, 2)) == struct.pack("<H", guessed), "the guess was not the request's id"


def test_e1000e_drops_a_split_frame_with_a_false_length(reference):
    drops_a_split_frame_with_a_false_length(reference)


def test_nvme_refuses_a_completion_before_the_submission(reference):
    refuses_a_completion_before_the_submission(reference)
