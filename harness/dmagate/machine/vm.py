"""One QEMU process and its connections, and the standalone NIC if the device is that."""

import os
import re
import socket
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from dmagate.builds import nic
from dmagate.errors import BootRace, GuestLost
from dmagate.machine import translations
from dmagate.machine.agent import Agent
from dmagate.machine.channels import Switchboard
from dmagate.machine.console import PANIC, Console
from dmagate.machine.debugger import Debugger
from dmagate.machine.generic import DISK_SIZE
from dmagate.machine.lines import Lines
from dmagate.machine.monitor import Monitor
from dmagate.machine.process import Process
from dmagate.machine.spec import DUT, PEER, SPARE, Spec
from dmagate.machine.wire import Wire


class Machine:
    """Starts QEMU, paused."""

    spec: Spec
    console: Console

    def __init__(self, spec: Spec, given: Mapping[str, int] = {}) -> None:
        """`given` has descriptors of the caller's own, such as a plugin's memory."""
        self.spec = spec
        self.capture: deque[bytes] = deque(maxlen=64)  # the latest frames on all wires
        self.board = Switchboard(spec.limits.step)
        self.progress: Callable[[], object] = lambda: None  # a long trial calls this to show that it is not hung
        self.bounce_pool = range(0)  # of a confidential guest: the physical addresses that are always in reach
        self.nic: Process | None = None
        self.nic_monitor: Monitor | None = None
        wired = [slot.id for slot, device in spec.devices if "network" in device.can]

        with ExitStack() as ours, ExitStack() as theirs:
            fds, ends = dict(given), dict[str, socket.socket]()
            if spec.looped:
                fds |= {
                    name: theirs.enter_context(end).fileno()
                    for name, end in zip(wired, socket.socketpair(), strict=True)
                }
                wired = []
            for name in ("console", "agent", "monitor", "debugger", "branch", *wired):
                near, far = socket.socketpair(
                    type=socket.SOCK_SEQPACKET if spec.bursts and name in wired else socket.SOCK_STREAM
                )
                ends[name], fds[name] = ours.enter_context(near), theirs.enter_context(far).fileno()
            for name, path in spec.files.items():
                fds[name] = theirs.enter_context(path.open("rb")).fileno()
            if (store := translations.opened()) is not None:
                fds["translations"] = store
                theirs.callback(os.close, store)
            fds["disk"] = os.memfd_create("disk")
            theirs.callback(os.close, fds["disk"])
            os.ftruncate(fds["disk"], DISK_SIZE)
            if spec.device.standalone:
                fds["nic_folder"] = self._start_nic(fds.pop(DUT.id), ours)

            self.process = Process("QEMU", spec.command(fds), fds.values())
            self.monitor = Monitor(ends["monitor"], spec.limits.step)
            ours.callback(self.monitor.close)
            ours.callback(self.process.close)
            self._resources = ours.pop_all()

        self.console = Console(self.board, ends["console"], spec.architecture)
        self.agent = Agent(self.board, ends["agent"], spec.architecture)
        for port in (self.console, self.agent):  # when an arm64 serial port's socket is full, all of QEMU waits
            self.monitor.drain_meanwhile(port)
        self.debugger = Debugger(self.board, ends["debugger"])
        self.branch, self.branch_fd = Lines(self.board, ends["branch"]), fds["branch"]  # and its end in QEMU
        self.wires = {name: Wire(self.board, ends[name], self.capture) for name in wired}

    def _start_nic(self, wire: int, resources: ExitStack) -> int:
        """Returns the folder in which it listens, as a descriptor, since a socket's path has to be short."""
        folder = os.open(resources.enter_context(tempfile.TemporaryDirectory(prefix="dmagate-")), os.O_PATH)
        resources.callback(os.close, folder)
        near, far = map(resources.enter_context, socket.socketpair())
        command = [str(self.spec.nic or nic.build()), f"--socket=/proc/self/fd/{folder}/socket", f"--mac={DUT.mac}"]
        command += [f"--wire={wire}", f"--control={far.fileno()}"]
        self.nic = Process("the standalone NIC", command, [folder, wire, far.fileno()])
        far.close()
        self.nic_monitor = Monitor(near, self.spec.limits.step, self.nic.name)
        resources.callback(self.nic_monitor.close)
        resources.callback(self.nic.close)
        self.nic_monitor.connect()
        return folder

    def start(self) -> None:
        self.monitor.connect()
        for slot in (DUT, PEER, *([SPARE] if self.spec.spares else [])):
            self.monitor.command("adversary-attach", device=slot.id)
        self.monitor.command("clock-pace")
        if self.spec.traced:
            self.monitor.command("observer-cover")
        self.debugger.resume()

    def await_boot(self) -> None:
        try:
            self.agent.await_greeting(self.spec.limits.boot)
        except GuestLost as error:
            self._read_out()
            said, architecture = self.console.text(), self.spec.architecture
            if panic := PANIC.search(said):
                kind = BootRace if any(re.search(race, said) for race in architecture.boot_races) else GuestLost
                raise kind(f"the kernel panicked while it booted: {panic[1]}") from error
            if said or self.process.failure():
                raise
            hint = f"; is CONFIG_{architecture.vital_options[0]} set?"
            raise GuestLost(f"{error} with nothing on the console{hint}") from error

    def _read_out(self) -> None:
        """Take in what has been sent, but not all of a flood."""
        with suppress(GuestLost):
            for _ in range(100):
                if not self.board.drain():
                    break

    def require_nic(self) -> None:
        """A kernel may well report a bug when its device vanishes, and that is no effect of a fault."""
        if self.nic and self.nic.poll() is not None and self.process.poll() is None:
            raise GuestLost(f"{self.nic.name} exited")

    def last_words(self) -> list[str]:
        """The end of the console, and of the messages of a program that failed."""
        self._read_out()
        if self.agent.closed:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
        failures = (process.failure() for process in (self.process, self.nic) if process)
        return self.console.last_lines() + "\n".join(filter(None, failures)).splitlines()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> "Machine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
