"""Runs a user's shell command in a guest, on a device whose every loan the monitor knows."""

import os
import re
import select
import shlex
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from dmagate.errors import Inconclusive
from dmagate.guest.loading import bound_driver
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.machine.spec import DUT, Spec
from dmagate.scenarios.guest import Guest
from dmagate.traffic import peer

FOLDER = "/.dmagate"
SHELL = f"{FOLDER}/shell"  # starts bash with the command's variables, in its folder
CHUNK = 0xFFFF  # bytes; the most that one call of the agent's takes or gives
POLL_MS = 200


@dataclass(frozen=True)
class Command:
    text: str
    folder: str = "/"  # in which it starts
    path: tuple[str, ...] = ()  # the folders of the user's programs
    library_path: tuple[str, ...] = ()
    failing: bool = False  # it is then run again for each map that can be made to fail


def machine_for(spec: Spec) -> Spec:
    return replace(spec, spares=True, traced=not spec.kernel.lacks(["KALLSYMS"]), looped=peer.can_loop(spec))


class CommandRunner:
    """For a guest from `machine_for`, whose device has not been used."""

    def __init__(self, guest: Guest, command: Command) -> None:
        self._guest, self._agent, self._command = guest, guest.agent, command
        self._spec = guest.machine.spec

    def _write(self, path: str, text: str) -> None:
        data, fd = os.fsencode(text), self._agent.call(Sys.OPEN, path, os.O_WRONLY | os.O_CREAT, 0o755)
        pieces = (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))
        self._agent.run(*(Call(Sys.WRITE, fd, piece, len(piece)) for piece in pieces), Call(Sys.CLOSE, fd))

    def _tell_driver(self, folder: str, action: str) -> None:
        fd = self._agent.call(Sys.OPEN, f"{folder}/{action}", os.O_WRONLY)
        write = Call(Sys.WRITE, fd, DUT.pci_address, len(DUT.pci_address), may_fail=True)
        with sleeps_skipped(self._guest.machine):
            error = self._agent.run(write, Call(Sys.CLOSE, fd), limit=self._spec.limits.boot)[0].value
        if error < 0:
            raise Inconclusive(f"the driver of {self._spec.device.name} did not {action}: {os.strerror(-error)}")

    def _start_device(self) -> dict[str, str]:
        """The driver is bound anew, so that it sees both CPUs, and a built-in one has no loan from the boot."""
        guest, device = self._guest, self._spec.device
        guest.cpus.use_both()
        self._agent.call(Sys.SCHED_SETAFFINITY, 0, 8, struct.pack("<Q", 0b11))  # which the command inherits
        folder = bound_driver(guest, DUT, device)
        for action in ("unbind", "bind"):
            self._tell_driver(folder, action)
        if device.kind == "network":
            return peer.connect(guest)
        if device.kind == "other":
            return {}
        disk = guest.disk
        guest.ready_for(rule=True)
        disk.stop()
        return {"DEVICE": disk.path}

    def set_up(self) -> None:
        command, variables = self._command, self._start_device()
        variables |= {"PCI": DUT.pci_address, "HOME": "/root", "PATH": ":".join([*command.path, "/bin"])}
        variables |= {"LD_LIBRARY_PATH": ":".join(command.library_path)} if command.library_path else {}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        folder = shlex.quote(command.folder)
        self._agent.shell(f"""
            mkdir -p {FOLDER} /tmp /root /etc /usr/bin /dev/shm
            mkfifo {FOLDER}/output {FOLDER}/status
            ln -s /proc/self/fd /dev/fd
            ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
            [ -e /usr/bin/env ] || ln -s /bin/env /usr/bin
            [ -e /etc/passwd ] || echo root:x:0:0::/root:/bin/bash >/etc/passwd
            ln -sf bash /bin/sh""")
        entering = f"[ -d {folder} ] || /bin/mkdir -p {folder}; cd {folder} || exit"
        self._write(SHELL, f'#!/bin/busybox sh\n{entering}\nexport {exports}\nexec /bin/bash "$@"\n')
        self._write(f"{FOLDER}/command", command.text)

    def _kill_all(self) -> None:
        """The agent is init, which this spares."""
        self._agent.call(Sys.KILL, -1, 9, may_fail=True)

    def run(self, limit: float, show: Callable[[bytes], object]) -> int | None:
        """Returns its exit status, or None after `limit` seconds. `show` gets its output as it comes."""
        agent, deadline = self._agent, time.monotonic() + limit
        flags = os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC
        fds = [agent.call(Sys.OPEN, f"{FOLDER}/{name}", flags) for name in ("status", "output")]
        wait = Call(Sys.POLL, b"".join(struct.pack("<i2h", fd, select.POLLIN, 0) for fd in fds), 2, POLL_MS)
        reads = [Call(Sys.READ, fd, Out(CHUNK, trimmed=True), CHUNK, may_fail=True) for fd in fds]
        start = f'/bin/busybox setsid {SHELL} -c "$(<{FOLDER}/command)" </dev/null >{FOLDER}/output 2>&1'
        agent.shell(f"{{ {start} && status=0 || status=$?; echo $status >{FOLDER}/status; }} >/dev/null 2>&1 &")
        status = b""
        while not status and (left := deadline - time.monotonic()) > 0:
            replies = agent.run(wait, *reads, limit=left + self._spec.limits.step)
            status, output = (each.buffers[0] for each in replies[1:])
            show(output)
        self._kill_all()
        for reply in agent.run(reads[1], reads[1], *(Call(Sys.CLOSE, fd) for fd in fds))[:2]:  # all that a pipe holds
            show(reply.buffers[0])
        return int(status) if status else None

    def modules(self) -> set[str]:
        """Those that are loaded, each with its address."""
        listed = self._agent.try_shell("cat /proc/modules")[1]
        return set(map(" ".join, re.findall(r"^(\S+) .* (0x\w+)", listed, re.MULTILINE)))

    @property
    def bound(self) -> bool:
        return self._guest.exists(f"{DUT.sysfs}/driver")

    def unbind(self) -> None:
        """From whichever driver has the device now, if any has."""
        self._kill_all()
        if self.bound:
            self._tell_driver(f"{DUT.sysfs}/driver", "unbind")
