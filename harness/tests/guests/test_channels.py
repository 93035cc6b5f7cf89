"""What the harness hears from a real guest: the agent's bytes, and the kernel's symbols."""

import itertools
import random
import time
from dataclasses import replace

import pytest
from stack import booted

from dmagate import Call, Out, Sys
from dmagate.errors import GuestLost, Inconclusive
from dmagate.guest.stops import MARKER, MARKER_POINTS, Stops
from dmagate.machine import channels
from dmagate.machine.agent import repeated
from dmagate.machine.spec import Limits


def test_bytes_reach_the_agent_and_come_back_whole(reference):
    with booted(reference.spec("off", "nvme", "none")) as machine:
        for size in (1, 15, 16, 17, 256, 4070, 4096, 4097, 0xFFFF):
            data = random.Random(size).randbytes(size)
            assert machine.agent.run(Call(Sys.GETPPID, Out(size, data)))[0].buffers == (data,)


def an_unread_console_stalls_nothing(setup, port):
    with booted(setup.spec("off", "nvme", "none")) as machine:
        # On a busy host the kernel would put a line of its own among the numbers: "hrtimer: interrupt took ...".
        machine.agent.write_file("/proc/sys/kernel/printk", "1")
        calls = [Call(Sys.SHELL, f"seq 5000 >/dev/{port}; printf 'no newline' >/dev/{port}", b"", 0, Out(4))]
        machine.agent.submit(calls)
        time.sleep(0.5)  # its socket fills
        for _ in range(2000):
            assert machine.monitor.command("query-status")["running"]
        machine.agent.collect(calls)
        machine.console.expect(lambda: machine.console.buffer.endswith(b"no newline") or None, "the end did not come")
        assert machine.console.text().split("\n")[-5001:-1] == [str(number) for number in range(1, 5001)]


def test_a_console_that_nobody_reads_for_a_while_stalls_nothing(reference):
    an_unread_console_stalls_nothing(reference, "ttyS0")


def test_a_flood_on_the_agents_port_is_noticed_between_its_calls(reference, monkeypatch):
    monkeypatch.setattr(channels, "MAX_BACKLOG", 10_000)
    with booted(reference.spec("off", "nvme", "none")) as machine:
        machine.agent.submit([Call(Sys.SHELL, "yes >/dev/ttyS1", b"", 0, Out(4))])
        with pytest.raises(GuestLost, match="floods"):
            while len(machine.agent.buffer) < 100_000:
                machine.monitor.command("query-status")


def test_a_stop_is_found_after_a_ringful_of_others_and_given_up_in_time(reference):
    spec = reference.spec("off", "nvme", "none")
    with booted(spec) as machine:
        stops, passed = Stops(machine), itertools.count(1)
        with stops.at(MARKER_POINTS, by=repeated([MARKER], 300), when=lambda _: next(passed) == 300):
            assert next(passed) == 301
        machine.spec = replace(spec, limits=Limits(step=0.2))
        endless = stops.at(MARKER_POINTS, by=repeated([MARKER], 30_000), when=lambda _: False)
        with pytest.raises(Inconclusive, match="belonged to the trial"), endless:
            pass
