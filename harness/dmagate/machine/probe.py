"""Finds out what a QEMU can do, by trying."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.errors import UsageError
from dmagate.machine import models
from dmagate.machine.spec import SWITCH
from dmagate.machine.tables import Part

COMMANDS = {"adversary-attach", "adversary-read", "adversary-write", "adversary-race", "observer-routes", "clock-pace"}
COMMANDS |= {"observer-reach", "adversary-warm", "observer-breaches", "observer-coverage", "clock-skip"}
COMMANDS |= {"proxy-start", "proxy-configure"}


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
