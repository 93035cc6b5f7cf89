"""What the harness hears from a real guest: the agent's bytes, and the kernel's symbols."""

import itertools
import random
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from helpers import debian_arm64, debian_kernel, slow
from stack import booted

from dmagate import Call, Guest, Out, Sys
from dmagate.cli.common import prepare
from dmagate.errors import GuestLost, Inconclusive
from dmagate.guest import kallsyms
from dmagate.guest.stops import MARKER, MARKER_POINTS, Stops
from dmagate.host import cache
from dmagate.machine import channels
from dmagate.machine.agent import repeated
from dmagate.machine.spec import Limits


def test_bytes_reach_the_agent_and_come_back_whole(reference):
    with booted(reference.spec("off", "nvme", "none")) as machine:
        for size in (1, 15, 16, 17, 256, 4070, 4096, 4097, 0xFFFF):
            data = random.Random(size).randbytes(size)
            assert machine.agent.run(Call(Sys.GETPPID, Out(size, data)))[0].buffers == (data,)


@pytest.mark.parametrize("port", ["ttyS0", slow("ttyAMA0")])
def test_a_console_that_nobody_reads_for_a_while_stalls_nothing(reference, port):
    setup = reference if port == "ttyS0" else prepare(debian_arm64())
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


@pytest.fixture
def guests(reference, tmp_path, monkeypatch):
    """Boots Debian's kernel, which has KASLR and modules, with no symbols in the cache."""
    spec = prepare(debian_kernel("6.12", headers=True)).spec("off", "nvme", "none")
    monkeypatch.setattr(cache, "root", lambda: tmp_path)

    @contextmanager
    def boot():
        with booted(spec) as machine:
            guest = Guest(machine)
            _ = guest.module
            yield guest

    return boot


def places(symbols):
    return [(s.start, s.label, s.module) for s in symbols.all if not s.module.startswith(kallsyms.GENERATED)]


@pytest.mark.slow
def test_cached_symbols_are_those_of_a_later_boot_and_survive_damage(guests, tmp_path):
    with guests() as guest:
        first = places(guest.stops.symbols)
    with guests() as guest:
        true = guest.stops._read_symbols()
        assert {"", "nvme", "dmagate_canary"} <= {symbol.module for symbol in true.all}
        assert places(true) != first
        assert places(kallsyms.cached(guest.machine, lambda: pytest.fail("the guest was asked"))) == places(true)

        [file] = tmp_path.glob(f"{kallsyms.KIND}/*/{kallsyms.FILE}")
        file.write_text(file.read_text().replace("1", "2"))
        kallsyms._load.cache_clear()
        assert places(kallsyms.cached(guest.machine, lambda: true)) == places(true)
