"""Finds out what a QEMU and a host can do, by trying."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.errors import Inconclusive, SetupError, UsageError
from dmagate.host import progress
from dmagate.machine import models
from dmagate.machine.spec import SWITCH, Limits, Spec
from dmagate.machine.tables import Part
from dmagate.machine.vm import Machine

COMMANDS = {"adversary-attach", "adversary-read", "adversary-write", "adversary-race", "observer-routes", "clock-pace"}
COMMANDS |= {"observer-reach", "adversary-warm", "observer-follow", "clock-skip"}
KVM_LIMITS = Limits(boot=10, step=5)


class Accel(StrEnum):
    TCG = "tcg"
    KVM = "kvm"
    AUTO = "auto"


def qemu_version(qemu: Path) -> str:
    if not (match := re.search(r"QEMU emulator version (\S+)", models.ask(qemu, "--version").stdout)):
        raise UsageError(f"{qemu} is not a QEMU system emulator")
    return match[1]


def qemu_lacks(qemu: Path, parts: Sequence[Part]) -> list[str]:
    """Of what a cell needs with these devices and IOMMUs. A user's own device is tried when it is used."""
    qemu_version(qemu)
    requests = "".join(json.dumps({"execute": name}) for name in ("qmp_capabilities", "query-commands", "quit"))
    answers = models.ask(qemu, "-machine", "none", "-display", "none", "-qmp", "stdio", stdin=requests).stdout
    lacks = [f"the QMP command {name}" for name in sorted(COMMANDS) if f'"{name}"' not in answers]
    devices = [*SWITCH, *models.devices_of(part for part in parts if not part.defined_at)]
    return list(dict.fromkeys([*lacks, *models.lacking(qemu, devices)]))


def require_target(qemu: Path, architecture: Architecture) -> None:
    qemu_version(qemu)
    machine = architecture.machine[1].partition(",")[0]
    if not re.search(rf"^{machine} ", models.ask(qemu, "-machine", "help").stdout, re.M):
        raise UsageError(f"{qemu} lacks the machine {machine}, so it cannot boot a kernel for {architecture.name}")


def require_qemu(qemu: Path, parts: Sequence[Part]) -> None:
    if lacks := qemu_lacks(qemu, parts):
        raise UsageError(f"{qemu} lacks {', '.join(lacks)}. Build it with qemu-patches/ and malicious-nic/qemu/.")


def why_no_kvm(spec: Spec) -> str:
    """/dev/kvm can open and still not run a guest, so boot one and stop it as a trial would."""
    if not spec.architecture.native:
        return f"the kernel is for {spec.architecture.name}, and the host is not"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "/dev/kvm cannot be opened"
    try:
        with progress.step("trying KVM"), Machine(replace(spec, accel="kvm", limits=KVM_LIMITS)) as machine:
            machine.start()
            machine.await_boot()
            machine.debugger.interrupt()
            machine.debugger.step()
    except Inconclusive as error:
        return f"under KVM, {error}"
    return ""


def choose_accel(wanted: Accel, spec: Spec) -> str:
    if wanted is Accel.TCG:
        return "tcg"
    if not (reason := why_no_kvm(spec)):
        return "kvm"
    if wanted is Accel.KVM:
        raise SetupError(f"KVM does not work here: {reason}")
    progress.console.print(f"using TCG: {reason}")
    return "tcg"
