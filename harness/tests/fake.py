"""A guest that needs no QEMU, and a whole run on it. All from `CellRun` to the gate is the real code."""

import socket
from collections import deque
from dataclasses import replace
from random import Random
from types import SimpleNamespace

from helpers import results_of

from dmagate import Effect, Variant, Weakness, scenario
from dmagate.cell import guests, run
from dmagate.cell.facts import Readback
from dmagate.cell.plan import cells_of
from dmagate.cell.work import Setup, Workers
from dmagate.cli.common import claims
from dmagate.cli.watching import Watcher
from dmagate.devices.journal import Journal
from dmagate.gate.rules import judge
from dmagate.kernels.kernel import Kernel
from dmagate.machine.channels import Switchboard
from dmagate.machine.console import Console

WARNING = "WARNING: CPU: 0 PID: 1 at drivers/iommu/iommu.c:1 iommu_map+0x1/0x2"


class FakeMachine:
    nic = None

    def __init__(self, spec, _):
        self.spec, self.board, self.capture = spec, Switchboard(1), deque()
        self._sockets = socket.socketpair()
        self.console = Console(self.board, self._sockets[0])

    def start(self):
        self.console.feed(b"Linux version fake\n")

    def await_boot(self):
        pass

    def require_nic(self):
        pass

    def last_words(self):
        return self.console.last_lines()

    def close(self):
        for end in self._sockets:
            end.close()


class FakeGuest:
    dma_monitor = None

    def __init__(self, machine):
        self.machine, self.random, self.overflows, self.mapped = machine, Random(), 0, 0
        self.protection, self.append = machine.spec.protection.name, machine.spec.append
        self.device = SimpleNamespace(journal=Journal(), route=lambda _: SimpleNamespace(overflows=self.overflows))
        self.driver = SimpleNamespace(left_mapped=False, reset=lambda: None)
        self.checks, self.mode = 0, self.protection

    def ready_for(self, *, rule):
        pass

    def reseed(self, purpose):
        pass

    def check(self):
        self.checks += 1

    def mapped_pages(self):
        return self.mapped

    def warn(self, line=WARNING):
        self.machine.console.feed(f"{line}\n iommu_map+0x1/0x2\n---[ end trace 0 ]---\n".encode())

    def attempt(self, seen=False, **more):
        """The device writes to memory."""
        journal = self.device.journal
        journal.attempts += 1
        if journal.reports_before_fault is None:
            journal.reports_before_fault = len(self.machine.console.reports)
        return Effect(seen, **more)


def hits_under(*protections):
    return lambda guest, *_: guest.attempt(guest.protection in protections)


def fake_scenario(trial, name="my.own", variants=("one",), weakness=Weakness.WINDOW, **more):
    variants = [Variant(each, each) if isinstance(each, str) else each for each in variants]
    made = scenario(weakness=weakness, effect="it happened", guards=["a.c"], variants=variants, **{"trials": 2} | more)
    return replace(made(trial), name=name, source_key=name)


class FakeRuns:
    """`on_boot` is given each new guest. `booted` has them all."""

    def __init__(self, folder, monkeypatch):
        self.out, self.booted, self.on_boot, self.order = folder / "out", [], lambda guest: None, None
        (qemu := folder / "qemu").touch()
        self.setup = Setup(qemu, Kernel(qemu, "6.12.0", "0" * 64, None), qemu)
        monkeypatch.setenv("DMAGATE_CACHE", str(folder / "cache"))
        monkeypatch.setattr(guests, "Machine", FakeMachine)
        monkeypatch.setattr(guests, "Guest", self._boot)
        monkeypatch.setattr(guests, "read_back", self._read_back)
        monkeypatch.setattr(run, "dispatch", self._dispatch)

    def with_kernel(self, **changes):
        self.setup = replace(self.setup, kernel=replace(self.setup.kernel, **changes))

    def _boot(self, machine):
        self.booted.append(guest := FakeGuest(machine))
        self.on_boot(guest)
        return guest

    @staticmethod
    def _read_back(guest):
        problem = "" if guest.mode == guest.protection else f"{guest.protection} is not in force"
        return Readback(mode=guest.mode, problem=problem, found={})

    def _dispatch(self, setup, tasks, workers, deliver):
        worker = SimpleNamespace(setup=setup, guests=workers.guests, scenarios=self._scenarios)
        try:
            for task in self.order(tasks) if self.order else tasks:
                deliver(task.receive(task.run(worker)))
        finally:
            workers.guests.discard()

    def __call__(self, *scenarios, protections=("strict",), device="nvme", inspect=None, fail_fast=False, **plan):
        """Returns the gate's judgement."""
        self._scenarios = {each.name: each for each in scenarios}
        keys = cells_of(list(self._scenarios), protections, [device], ["intel"], self.setup.tables)
        plan |= {"cells": [key.id for key in keys], "applicable": len(keys)}
        found = results_of(complete=False, plan=plan, claims=claims(self.setup.tables))
        watch = Watcher(found, fail_fast=fail_fast)
        run.Run(self.setup, self._scenarios, found, Workers(), self.out, lambda key: key.id, inspect, watch).run(keys)
        return judge(found)
