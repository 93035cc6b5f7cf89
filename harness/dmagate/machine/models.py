"""Finds out whether a QEMU has the device models that some machines use."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.errors import UsageError
from dmagate.machine.tables import Device, Part


def ask(qemu: Path, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    try:
        command = [str(qemu.absolute()), *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot run {qemu}: {error}") from error


def devices_of(parts: Iterable[Part]) -> list[str]:
    """Each -device of the parts."""
    found = [text for part in parts for flag, text in pairwise(part.qemu) if flag == "-device"]
    return ["vfio-user-pci,x-dma-messages" if '"vfio-user-pci"' in text else text for text in found]


def lacking(qemu: Path, devices: Iterable[str]) -> Iterator[str]:
    for device in sorted(set(devices)):
        name = device.partition(",")[0]
        properties = ask(qemu, "-device", f"{name},help").stdout
        if "options:" not in properties and "no options" not in properties:
            yield f"the device {name}"
        else:
            ours = re.findall(r",(x-[\w-]+)", device)
            yield from (f"{name}'s property {each}" for each in ours if each not in properties)


def require_defined(qemu: Path, device: Device, architecture: Architecture) -> None:
    """Have QEMU make a user's device, so that a wrong model or property is refused before any guest boots."""
    place = {"id": "dut", "bus": "bus=rootport", "mac": "52:54:00:00:00:01"}
    arguments = ["-nodefaults", "-no-user-config", "-display", "none", "-S", "-qmp", "stdio", "-L", str(qemu.parent)]
    arguments += [*architecture.machine, "-accel", "tcg", "-device", "pcie-root-port,id=rootport,chassis=1"]
    arguments += ["-netdev", "hubport,id=dut,hubid=0"]
    file = re.compile(r"file,(node-name=\w+),filename=\{disk\},locking=off")
    arguments += [file.sub(r"null-co,\1", text).format(**place) for text in device.qemu]
    done = ask(qemu, *arguments, stdin='{"execute":"qmp_capabilities"}{"execute":"quit"}')
    if done.returncode:
        said = [line.rpartition(": ")[2] for line in done.stderr.splitlines() if "warning" not in line]
        raise UsageError(f"{device.defined_at}.qemu: QEMU cannot make this {device.kind} device: {' '.join(said)}")
