"""Stop points: breakpoints on kernel functions, at which the guest and its clock stand still.

On the way to one, QEMU slows the clock (`clock-pace`), or a timer would close windows that hardware leaves open.
"""

import mmap
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dmagate.architectures import ARCHITECTURES
from dmagate.devices.observer import Observer
from dmagate.errors import Inconclusive
from dmagate.guest import kallsyms
from dmagate.guest.symbols import Symbols
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.vm import Machine

SYSTEM_CALL_PREFIXES = ("__do_sys_", *(each.system_call_prefix for each in ARCHITECTURES.values()))
MAX_KALLSYMS = 64 << 20
# A system call that only the agent makes, to be stopped between two others.
MARKER = Call(Sys.GETPPID)
MARKER_POINTS = ("__do_sys_getppid",)
# Later functions that serve as well, for the runs in which the guest does not enter a point itself
STAND_INS = {
    # virtio-net starts these without an interrupt, if the device is done before the driver has asked for one.
    "vring_interrupt": ("virtnet_poll_tx", "virtnet_poll"),
    # LTO may inline these where they are called, and still leave their symbols.
    "ip_output": ("ip_finish_output", "ip_finish_output2"),
    "ip6_output": ("ip6_finish_output", "ip6_finish_output2"),
}


def _spellings(point: str) -> list[str]:
    """A system call's function is named after the architecture, and any of those names will do for it."""
    calls = [point.removeprefix(prefix) for prefix in SYSTEM_CALL_PREFIXES if point.startswith(prefix)]
    return [prefix + call for call in calls for prefix in SYSTEM_CALL_PREFIXES] or [point]


def _with_stand_ins(points: Sequence[str]) -> set[str]:
    return {name for point in points for name in (*_spellings(point), *STAND_INS.get(point, ()))}


@dataclass(frozen=True)
class Stop:
    """The guest, stopped on entry to a function."""

    machine: Machine
    cpu: int
    arguments: tuple[int, ...]
    address: int = 0  # of the function; see `Stops.entries`

    def read(self, address: int, length: int) -> bytes | None:
        return self.machine.debugger.read(address, length)

    def is_mapped(self, address: int) -> bool:
        return Observer(self.machine.monitor).translate(self.cpu, address) is not None

    def physical(self, address: int) -> int:
        physical = Observer(self.machine.monitor).translate(self.cpu, address)
        if physical is None:
            raise Inconclusive(f"the guest has nothing at {address:#x}")
        return physical


Condition = Callable[[Stop], object]


class Stops:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.known: Symbols | None = None  # as they were last read
        self._outdated = True

    def _read_symbols(self) -> Symbols:
        """The serial port is too slow for megabytes. It brings one stop point, at which QEMU saves the rest."""
        agent, flags = self._machine.agent, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = agent.call(Sys.MMAP, 0, MAX_KALLSYMS, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        names, room = f" {' '.join(_with_stand_ins(MARKER_POINTS))} ", Out(8, struct.pack("<Q", MAX_KALLSYMS))
        call = Call(Sys.SYMBOLS, names, Out(0xFFFF, trimmed=True), 0xFFFF, copy, room, may_fail=True)
        [reply] = agent.run(call, limit=self._machine.spec.limits.boot)
        if reply.value < 0:
            raise Inconclusive("the guest has no /proc/kallsyms, which stop points need (CONFIG_KALLSYMS)")
        self.known, self._outdated = self.known or Symbols(reply.buffers[0].decode(errors="replace")), False
        size = min(int.from_bytes(reply.buffers[1], "little"), MAX_KALLSYMS)
        with tempfile.NamedTemporaryFile("r", errors="replace", prefix="dmagate-") as file:
            with self.at(MARKER_POINTS, by=[MARKER, Call(Sys.MUNMAP, copy, MAX_KALLSYMS)]) as stop:
                self._machine.monitor.command(
                    "memsave", val=copy, size=size, filename=file.name, **{"cpu-index": stop.cpu}
                )
            return Symbols(file.read())

    @property
    def symbols(self) -> Symbols:
        """All of kallsyms. Reading it needs a running guest."""
        if self._outdated or not self.known:
            machine = self._machine
            if machine.agent.read_file("/proc/sys/kernel/kptr_restrict") == "2":
                machine.agent.write_file("/proc/sys/kernel/kptr_restrict", "1")
            # What a plugin counts should not depend on what the cache holds.
            self.known = self._read_symbols() if machine.spec.plugin else kallsyms.cached(machine, self._read_symbols)
            self._outdated = False
        return self.known

    def entries(self, points: Sequence[str]) -> set[int]:
        def found(symbols: Symbols) -> set[int]:
            return {address for name in _with_stand_ins(points) for address in symbols.entries_of(name)}

        if not (addresses := (self.known and found(self.known)) or found(self.symbols)):
            raise Inconclusive(f"the guest's kallsyms has no stop point {' or '.join(points)}")
        return addresses

    def forget(self) -> None:
        """Loading a module brings new symbols."""
        self._outdated = True

    def _run_to(self, points: Sequence[str], start: Callable[[], object], when: Condition | None) -> Stop:
        debugger, addresses = self._machine.debugger, self.entries(points)
        debugger.set_breakpoints(addresses, on=True)
        debugger.resume()
        start()
        # No count would do: a driver may first unmap a whole ring of earlier buffers, with a stop at each.
        deadline = time.monotonic() + self._machine.spec.limits.step
        failure = f"the stop point {points[0]} was not reached"
        while time.monotonic() < deadline:
            halt = debugger.wait_for_halt(failure)
            architecture = self._machine.spec.architecture
            arguments = tuple(halt.registers[number] for number in architecture.argument_registers)
            stop = Stop(self._machine, halt.cpu, arguments, halt.registers[architecture.program_counter])
            if when is None or when(stop):
                # With the breakpoints gone, an interrupt cannot make this stop fire a second time.
                debugger.set_breakpoints(addresses, on=False)
                return stop
            failure = f"no stop at {points[0]} belonged to the trial"
            debugger.step()
            debugger.resume()
        raise Inconclusive(failure)

    @contextmanager
    def at(
        self,
        points: Sequence[str],
        by: Sequence[Call] | Callable[[], object],
        when: Condition | None = None,
        then: Sequence[str] = (),
    ) -> Iterator[Stop]:
        """Stop at the first of `points` that `by` leads to and `when` accepts.

        `then` names points that will be passed to `advance`.
        An exception leaves the guest stopped, and the harness then discards it.
        """
        agent = self._machine.agent
        for group in filter(None, (points, then)):
            self.entries(group)  # needs a running guest
        self._machine.debugger.interrupt()
        yield self._run_to(points, by if callable(by) else lambda: agent.submit(by), when)
        self._machine.debugger.resume()
        if not callable(by):
            agent.collect(by)

    def advance(self, points: Sequence[str], by: Callable[[], object] = lambda: None) -> Stop:
        """From inside `at`, run on to a later point. `by` sends what the guest waits for on the way."""
        self._machine.debugger.step()
        return self._run_to(points, by, None)
