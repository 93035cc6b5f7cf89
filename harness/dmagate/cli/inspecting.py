"""Hands a guest to the user: a shell on its console, or its gdbstub."""

import os
import select
import socket
import tempfile
import termios
import tty
from contextlib import ExitStack, suppress

from dmagate.cell.guests import GuestCache
from dmagate.errors import Inconclusive
from dmagate.gate.cases import BAD
from dmagate.gate.rules import judge_part
from dmagate.host import progress, streams
from dmagate.machine.agent import Call, Sys
from dmagate.machine.vm import Machine
from dmagate.reports.wording import describe
from dmagate.results.model import Cell, Results, Verdict
from dmagate.scenarios.command import SHELL

END_OF_INPUT = b"\nexit\n"


def attach_shell(machine: Machine) -> None:
    """Return when the shell exits, or the guest dies."""
    start = f"exec $(ls {SHELL} 2>/dev/null || echo sh) -i <>/dev/{machine.spec.architecture.serial}0 >&0 2>&0"
    machine.agent.submit(calls := [Call(Sys.SHELL, f"exec setsid sh -c '{start}'", b"", 0, bytes(4))])
    wires = [wire.socket for wire in machine.wires.values() if wire.answer]
    console, agent = machine.console.socket, machine.agent.socket
    watched: list[socket.socket | int] = [console, agent, *wires]
    typing, seen = False, b""
    with ExitStack() as stack:
        screen = stack.enter_context(streams.forgiving(1))
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0)
        while True:
            ready = select.select(watched, [], [])[0]
            if console in ready and (shown := console.recv(4096)):
                screen.write(shown)
                screen.flush()
                seen = seen[-1:] + shown  # the prompt may come a byte at a time
                if not typing and b"# " in seen:  # what is sent before the prompt is lost
                    typing = True
                    watched.append(0)
            elif 0 in ready:
                typed = os.read(0, 256)
                console.sendall(typed or END_OF_INPUT)
                if not typed:
                    watched.remove(0)
            elif agent not in ready and (busy := [wire for wire in wires if wire in ready]):
                machine.board.receive(busy[0])
            else:
                break
    with suppress(Inconclusive):
        machine.agent.collect(calls)


def serve_gdb(machine: Machine, patience: float | None) -> bool:
    """Pass one gdb session through to the harness's own connection. Returns whether one came in time."""
    with tempfile.TemporaryDirectory(prefix="dmagate-") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/gdb")
        server.listen()
        symbols = f" {vmlinux}" if (vmlinux := machine.spec.kernel.vmlinux) else ""
        progress.console.print(f"The guest waits for: gdb{symbols} -ex 'target remote {folder}/gdb'")
        if not select.select([server], [], [], patience)[0]:
            return False
        stub = machine.debugger.socket
        with server.accept()[0] as client, suppress(ConnectionError):
            while True:
                source = select.select([client, stub], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    break
                (stub if source is client else client).sendall(data)
        return True


class Inspector:
    """With no terminal there may be nobody to start gdb. It is then awaited for `patience` seconds, and only once."""

    def __init__(self, run: Results, *, gdb: bool, patience: float) -> None:
        self._run, self._gdb, self._patience = run, gdb, None if os.isatty(0) else patience
        self._attended = True

    def _hand_over(self, machine: Machine) -> None:
        running = machine.monitor.command("query-status")["running"]
        if self._gdb:
            if running:
                machine.debugger.interrupt()
            self._attended = serve_gdb(machine, self._patience)
            if not self._attended:
                progress.console.print(f"No gdb came within {self._patience:g} s, so the run goes on without it.")
        elif running:
            progress.console.print("This is its guest. Exit the shell to go on.")
            attach_shell(machine)
        else:
            progress.console.print("Its guest stands at a stop point, where only --gdb can look at it.")

    def __call__(self, cell: Cell, guests: GuestCache) -> None:
        ran = {name: variant for name, variant in cell.variants.items() if not variant.lacks}
        nothing_to_see = (
            not cell.stray_report
            and len(ran) < len(cell.variants)
            and not any(each.verdict in (Verdict.EXPOSED, Verdict.INCONCLUSIVE) for each in ran.values())
        )
        bad = judge_part(self._run, [cell]).having(*BAD)
        if not bad or (nothing_to_see and not bad[0].breach) or not self._attended:
            return
        with progress.paused():
            progress.console.print("\n    ".join(describe(bad[0])))
            if not (machine := guests.machine) or machine.process.poll() is not None:
                progress.console.print("Its guest is gone. The console is in the cell's folder.")
                return
            with suppress(Inconclusive):
                self._hand_over(machine)
        guests.discard()
