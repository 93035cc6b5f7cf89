"""What -p, -d, --iommu and -k select."""

from collections.abc import Sequence

from dmagate.architectures import X86_64, Architecture
from dmagate.cell import plan
from dmagate.cli.options import chosen
from dmagate.errors import UsageError
from dmagate.host import progress
from dmagate.machine.tables import IOMMUS, NO_IOMMU, PEERS, Part, Tables

Given = Sequence[str] | None


def iommus_for(architecture: Architecture, named: Sequence[str]) -> Sequence[str]:
    """Those that were named, or else the architecture's default."""
    if other := [name for name in named if name not in (*architecture.iommus, NO_IOMMU)]:
        choices = ", ".join(architecture.iommus)
        raise UsageError(f"a kernel for {architecture.name} cannot have the IOMMU {other[0]}. Choose from {choices}.")
    return named or architecture.iommus[:1]


class Guests:
    """The protections and devices of a run, a bench or an audit."""

    def __init__(self, protections: Given, devices: Given, tables: Tables) -> None:
        self.tables = tables
        self.named = {
            "protection": chosen("protection", protections, tables.protections),
            "device": chosen("device", devices, tables.devices),
        }
        self.devices = self.named["device"] or [name for name, each in tables.devices.items() if each.default]
        self.standalone = [name for name in self.devices if tables.devices[name].standalone]

    def note_unused(self) -> None:
        theirs = [each.name for each in self.tables.defined_devices]
        if theirs and not {*theirs} & {*self.devices}:
            progress.console.print(f"Note: {theirs[0]} is defined, and only -d {theirs[0]} would test it")

    def protections(self, usual: Sequence[str]) -> Sequence[str]:
        return self.named["protection"] or usual


class Selection(Guests):
    """The cells of a run."""

    def __init__(
        self,
        scenarios: Sequence[str],
        protections: Given,
        devices: Given,
        iommus: Given,
        expressions: Given,
        tables: Tables,
    ) -> None:
        super().__init__(protections, devices, tables)
        self.named["IOMMU"] = chosen("IOMMU", iommus, IOMMUS)
        self._scenarios = scenarios
        self._filters = [plan.Filter(text, scenarios, tables) for text in expressions or [""]]

    def parts(self, architecture: Architecture) -> list[Part]:
        """The devices and IOMMUs that the guests may have, the honest NIC included."""
        iommus = iommus_for(architecture, self.named["IOMMU"])
        return [*(self.tables.devices[name] for name in (*self.devices, PEERS[0])), *(IOMMUS[name] for name in iommus)]

    def require_an_iommu(self) -> None:
        protections = self.named["protection"] or self.tables.protections
        if self.named["IOMMU"] == [NO_IOMMU] and any(self.tables.protections[name].iommu for name in protections):
            raise UsageError(f"--iommu {NO_IOMMU} goes only with -p off and -p confidential")

    def cells(self, usual_protections: Sequence[str], architecture: Architecture = X86_64) -> list[plan.CellKey]:
        iommus = self.named["IOMMU"] or iommus_for(architecture, ())
        keys = plan.cells_of(self._scenarios, self.protections(usual_protections), self.devices, iommus, self.tables)
        return [key for key in keys if any(each.matches(key) for each in self._filters)]
