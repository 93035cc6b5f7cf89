"""Sees what a device cannot, to aim a fault and to explain it. It changes nothing."""

from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dmagate.machine.monitor import Monitor
from dmagate.results.model import ELSEWHERE


@dataclass(frozen=True)
class Translation:
    """Where an I/O address leads, and with which rights."""

    physical: int
    read: bool
    write: bool


@dataclass(frozen=True)
class Route:
    """What the IOMMU would do with an I/O address."""

    format: str | None  # None if the device bypasses it
    live: Translation | None
    cached: Translation | None
    overflows: int
    refusals: int = 0

    @property
    def physical(self) -> int | None:
        mapping = self.cached or self.live
        return mapping.physical if mapping else None

    def describe(self, meant: int | None) -> str:
        if self.physical is None:
            return "none"
        if meant is not None and self.physical != meant:
            return ELSEWHERE
        if self.format is None:
            return "untranslated"
        return "live" if self.live and self.live.physical == self.physical else "cached"


@dataclass(frozen=True)
class IommuState:
    """See `observer-iommu` in qapi/adversary.json."""

    hits: int
    misses: int
    invalidations: int
    cached: list[dict[str, int]]
    tables: dict[str, int] | None = None


class Observer:
    """Sees what a device cannot. It changes nothing."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def routes(self, device: str, addresses: Sequence[int]) -> list[Route]:
        routes = []
        for found in self._monitor.command("observer-routes", device=device, addresses=addresses):
            live, cached = (Translation(**found[key]) if key in found else None for key in ("live", "cached"))
            routes.append(Route(found.get("format"), live, cached, found["overflows"], found.get("refusals", 0)))
        return routes

    def iommu(self, device: str) -> IommuState:
        return IommuState(**self._monitor.command("observer-iommu", device=device))

    def loans(self, name: str, address: int, *, translated: bool) -> list[dict[str, Any]]:
        """See `observer-loans` in qapi/adversary.json."""
        return list(self._monitor.command("observer-loans", name=name, address=address, translated=translated))

    def translate(self, cpu: int, address: int) -> int | None:
        found: dict[str, int] = self._monitor.command("observer-translate", cpu=cpu, address=address)
        return found.get("physical")

    def read(self, physical: int, length: int) -> bytes:
        return b64decode(self._monitor.command("observer-read", address=physical, length=length)["data"])
