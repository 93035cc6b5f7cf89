"""Compiles the ACPI table that marks the device's root port as external."""

from pathlib import Path

from dmagate import cache, host, paths
from dmagate.builds import prebuilt

SOURCE = paths.GUEST_KERNEL / "config/external-port.asl"


def external_port() -> Path:
    def make(folder: Path) -> None:
        host.output(["iasl", "-pssdt", SOURCE], cwd=folder)

    return (prebuilt.part("acpi") or cache.entry("acpi", cache.key(SOURCE), make)) / "ssdt.aml"
