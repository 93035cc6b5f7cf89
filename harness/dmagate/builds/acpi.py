"""Compiles the ACPI table that marks the device's root port as external."""

from pathlib import Path

from dmagate.builds import prebuilt
from dmagate.host import cache, commands, paths

SOURCE = paths.GUEST_KERNEL / "config/external-port.asl"


def external_port() -> Path:
    def make(folder: Path) -> None:
        commands.output(["iasl", "-pssdt", SOURCE], cwd=folder)

    return (prebuilt.part("acpi") or cache.entry("acpi", cache.key(SOURCE), make)) / "ssdt.aml"
