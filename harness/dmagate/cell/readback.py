"""Finds out which protection is really in force, from the guest and from QEMU."""

from pathlib import PurePosixPath

from dmagate.cell.facts import Readback
from dmagate.guest import sharing
from dmagate.machine.spec import DUT
from dmagate.machine.tables import CONFIDENTIAL, OFF, PROTECTIONS, Protection
from dmagate.scenarios.guest import Guest

# No driver is given this address, so it leads somewhere only if the device's addresses are physical.
PROBE = 0x100_0000
SHARED = "shared"  # what QEMU calls the tables of a confidential guest


def read_back(guest: Guest) -> Readback:
    spec = guest.machine.spec
    asked, built_in = spec.protection, PROTECTIONS.values()
    files = dict.fromkeys(name for protection in (*built_in, asked) for name in protection.confirm)
    found = {name: guest.agent.read_file(str(PurePosixPath(DUT.sysfs, name))) for name in files}
    route = guest.device.route(PROBE)
    tables = route.format if route.physical != PROBE else None
    if asked.shares and not spec.traced and sharing.pool_of(guest):  # without the monitor, nothing is refused
        tables = SHARED

    def differences(protection: Protection) -> list[str]:
        return [
            f"{name} reads {found[name] or 'nothing'}, not {value}"
            for name, value in protection.confirm.items()
            if found[name] != value
        ]

    holding = [each for each in built_in if each.confirm and not differences(each)]
    mode = CONFIDENTIAL if tables == SHARED else holding[-1].name if holding and tables else OFF

    problems = differences(asked)
    if asked.iommu and not asked.as_found and tables != spec.iommu.name:
        problems.append(f"QEMU translates the device by {tables or 'no'} tables, not by {spec.iommu.name}'s")
    if asked.shares and tables != SHARED:
        problems.append("the device reaches private memory")
    # A user's protection is whatever its own files confirm, and is never the mode found under another.
    if not problems and asked.defined_at and not asked.as_found:
        mode = asked.name
    if not problems and not asked.as_found and mode != asked.name:
        problems.append(f"the guest runs {mode}")
    # A kernel may be built to ignore its command line, or to put so much before it that the end is cut off.
    line = guest.agent.read_file("/proc/cmdline") or ""
    if lost := [each for each in spec.given_arguments if each.strip() not in line]:
        problems.append(f"the kernel did not get the arguments of {'--append' if spec.append in lost else '--define'}")
    problem = f"{asked.name} is not in force: {'; '.join(problems)}" if problems else ""
    return Readback(mode=mode, problem=problem, found=found | {"qemu": tables})
