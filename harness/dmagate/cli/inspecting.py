"""Hands a guest to the user: a shell on its console, or its gdbstub."""

import os
import select
import socket
import tempfile
import termios
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress

from dmagate.cell.guests import GuestCache
from dmagate.errors import Inconclusive
from dmagate.gate.rules import BAD, judge
from dmagate.host import progress, streams
from dmagate.machine.agent import Call, Sys
from dmagate.machine.vm import Machine
from dmagate.reports.wording import describe
from dmagate.results.model import Cell, Results

END_OF_INPUT = b"\nexit\n"


def attach_shell(machine: Machine) -> None:
    """Return when the shell exits, or the guest dies."""
    script = f"exec setsid sh -c 'exec sh -i <>/dev/{machine.spec.architecture.serial}0 >&0 2>&0'"
    machine.agent.submit([Call(Sys.SHELL, script, b"", 0, bytes(4))])
    console, agent = machine.console.socket, machine.agent.socket
    watched: list[socket.socket | int] = [console, agent]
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
            else:
                return


def serve_gdb(machine: Machine) -> None:
    """Pass one gdb session through to the harness's own connection."""
    with tempfile.TemporaryDirectory(prefix="dmagate-") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/gdb")
        server.listen()
        symbols = f" {vmlinux}" if (vmlinux := machine.spec.kernel.vmlinux) else ""
        progress.console.print(f"The guest waits for: gdb{symbols} -ex 'target remote {folder}/gdb'")
        stub = machine.debugger.socket
        with server.accept()[0] as client, suppress(ConnectionError):
            while True:
                source = select.select([client, stub], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (stub if source is client else client).sendall(data)


def inspector(run: Results, *, gdb: bool) -> Callable[[Cell, GuestCache], None]:
    def inspect(cell: Cell, guests: GuestCache) -> None:
        [finding] = judge(run.model_copy(update={"cells": [cell], "plan": None})).findings
        if finding.status not in BAD:
            return
        with progress.paused():
            progress.console.print("\n    ".join(describe(finding)))
            machine = guests.machine
            if not machine or machine.process.poll() is not None:
                progress.console.print("Its guest is gone. The console is in the cell's folder.")
                return
            with suppress(Inconclusive):
                running = machine.monitor.command("query-status")["running"]
                if gdb:
                    if running:
                        machine.debugger.interrupt()
                    serve_gdb(machine)
                elif running:
                    progress.console.print("This is its guest. Exit the shell to go on.")
                    attach_shell(machine)
                else:
                    progress.console.print("Its guest stands at a stop point, where only --gdb can look at it.")
        guests.discard()

    return inspect
