"""What -p, -d, --iommu and -k select."""

from collections.abc import Sequence

from dmagate.architectures import X86_64, Architecture
from dmagate.cell import plan
from dmagate.cli.options import chosen, defaults
from dmagate.errors import UsageError
from dmagate.machine.tables import DEVICES, IOMMUS, NO_IOMMU, PEERS, PROTECTIONS, Part

Given = Sequence[str] | None


def iommus_for(architecture: Architecture, named: Sequence[str]) -> Sequence[str]:
    """Those that were named, or else the architecture's default."""
    if other := [name for name in named if name not in (*architecture.iommus, NO_IOMMU)]:
        choices = ", ".join(architecture.iommus)
        raise UsageError(f"a kernel for {architecture.name} cannot have the IOMMU {other[0]}. Choose from {choices}.")
    return named or architecture.iommus[:1]


class Guests:
    """The protections and devices of a run, a bench or an audit."""

    def __init__(self, protections: Given, devices: Given) -> None:
        self.named = {
            "protection": chosen("protection", protections, PROTECTIONS),
            "device": chosen("device", devices, DEVICES),
        }
        self.devices = self.named["device"] or defaults(DEVICES)

    def protections(self, usual: Sequence[str]) -> Sequence[str]:
        return self.named["protection"] or usual


class Selection(Guests):
    """The cells of a run."""

    def __init__(
        self, scenarios: Sequence[str], protections: Given, devices: Given, iommus: Given, expressions: Given
    ) -> None:
        super().__init__(protections, devices)
        self.named["IOMMU"] = chosen("IOMMU", iommus, IOMMUS)
        self._scenarios = scenarios
        self._filters = [plan.Filter(text, scenarios) for text in expressions or [""]]

    def parts(self, architecture: Architecture) -> list[Part]:
        """The devices and IOMMUs that the guests may have, the honest NIC included."""
        iommus = iommus_for(architecture, self.named["IOMMU"])
        return [*(DEVICES[name] for name in (*self.devices, PEERS[0])), *(IOMMUS[name] for name in iommus)]

    def require_an_iommu(self) -> None:
        protections = self.named["protection"] or PROTECTIONS
        if self.named["IOMMU"] == [NO_IOMMU] and any(PROTECTIONS[name].iommu for name in protections):
            raise UsageError(f"--iommu {NO_IOMMU} goes only with -p off")

    def cells(self, usual_protections: Sequence[str], architecture: Architecture = X86_64) -> list[plan.CellKey]:
        iommus = self.named["IOMMU"] or iommus_for(architecture, ())
        keys = plan.cells_of(self._scenarios, self.protections(usual_protections), self.devices, iommus)
        return [key for key in keys if any(each.matches(key) for each in self._filters)]
